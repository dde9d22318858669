-- rule copy
-- {"write":{"steps":[{"name":"source","kind":"source","lookup":null},{"name":"target","kind":"target","lookup":null}],"stages":[{"columns":[],"tally":{"lookup":null,"grouped_by":null,"outcomes":[{"step":1,"effect":"reject","column":"code","cause":"null_value","reason":"null_value"},{"step":1,"effect":"reject","column":"code","cause":"too_long","reason":"too_long"},{"step":1,"effect":"reject","column":"code","cause":"does_not_fit","reason":"does_not_fit"}],"warnings":[0,1],"unique":[]},"import":null}]}}
SELECT CAST(s."code" AS TEXT) AS "c0", s."size" AS "c1", s."ratio" AS "c2", s."seen" AS "c3", s."price" AS "c4", s."quantity" AS "c5", s."note" AS "c6", s."digest" AS "c7", s."flag" AS "c8", CAST(s."details" AS TEXT) AS "c9", s."reference" AS "c10"
FROM "data"."raw_items" AS s;
-- []
