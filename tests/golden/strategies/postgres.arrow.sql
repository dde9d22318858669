-- rule append
-- {"write":{"steps":[{"name":"source","kind":"source","lookup":null},{"name":"target","kind":"target","lookup":null}],"stages":[{"columns":[],"tally":{"lookup":null,"grouped_by":null,"outcomes":[{"step":0,"effect":"fail","column":"id","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"day","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"at","cause":"does_not_fit","reason":"does_not_fit"},{"step":1,"effect":"fail","column":"id","cause":"null_value","reason":"null_value"}],"warnings":[],"unique":[]},"import":null}]}}
SELECT s."id" AS "c0", s."day" AS "c1", s."at" AS "c2"
FROM "data"."events" AS s;
-- []
-- rule replace
-- {"write":{"steps":[{"name":"source","kind":"source","lookup":null},{"name":"target","kind":"target","lookup":null}],"stages":[{"columns":[],"tally":{"lookup":null,"grouped_by":null,"outcomes":[{"step":0,"effect":"fail","column":"id","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"day","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"at","cause":"does_not_fit","reason":"does_not_fit"},{"step":1,"effect":"fail","column":"id","cause":"null_value","reason":"null_value"}],"warnings":[],"unique":[]},"import":null}]}}
SELECT s."id" AS "c0", s."day" AS "c1", s."at" AS "c2"
FROM "data"."events" AS s;
-- []
-- rule partitions
-- {"write":{"steps":[{"name":"source","kind":"source","lookup":null},{"name":"target","kind":"target","lookup":null}],"stages":[{"columns":[],"tally":{"lookup":null,"grouped_by":null,"outcomes":[{"step":0,"effect":"fail","column":"id","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"day","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"at","cause":"does_not_fit","reason":"does_not_fit"},{"step":1,"effect":"fail","column":"day","cause":"null_value","reason":"null_value"}],"warnings":[],"unique":[]},"import":null}]}}
SELECT s."id" AS "c0", s."day" AS "c1", s."at" AS "c2"
FROM "data"."events" AS s;
-- []
-- rule window
-- {"write":{"steps":[{"name":"source","kind":"source","lookup":null},{"name":"assert_1","kind":"assert","lookup":null},{"name":"aggregate_2","kind":"aggregate","lookup":null},{"name":"target","kind":"target","lookup":null}],"stages":[{"columns":[],"tally":{"lookup":null,"grouped_by":null,"outcomes":[{"step":0,"effect":"fail","column":"id","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"day","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"fail","column":"at","cause":"does_not_fit","reason":"does_not_fit"},{"step":1,"effect":"quarantine","column":"id","cause":"assertion_failed","reason":"assertion_failed"}],"warnings":[],"unique":[]},"import":null},{"columns":[],"tally":{"lookup":null,"grouped_by":2,"outcomes":[{"step":3,"effect":"filter","column":"day","cause":"filtered","reason":"filtered","depends_on_parameter":true},{"step":3,"effect":"fail","column":"day","cause":"null_value","reason":"null_value"}],"warnings":[],"unique":[],"group_origins":{"day":[["events","day"]],"event_count":[]}},"import":null}]}}
SELECT s."id" AS "c0", s."day" AS "c1", s."at" AS "c2"
FROM "data"."events" AS s;
-- []
-- rule incremental
-- {"write":{"steps":[{"name":"source","kind":"source","lookup":null},{"name":"cast_1","kind":"cast","lookup":null},{"name":"deduplicate_2","kind":"deduplicate","lookup":null},{"name":"target","kind":"target","lookup":null}],"stages":[{"columns":[],"tally":{"lookup":null,"grouped_by":null,"outcomes":[{"step":0,"effect":"quarantine","column":"id","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"quarantine","column":"day","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"quarantine","column":"at","cause":"does_not_fit","reason":"does_not_fit"},{"step":2,"effect":"deduplicate","column":null,"cause":"duplicate","reason":"duplicate"},{"step":3,"effect":"quarantine","column":"id","cause":"null_value","reason":"null_value"}],"warnings":[],"unique":[]},"import":null}]}}
SELECT s."id" AS "c0", s."day" AS "c1", s."at" AS "c2", CAST(coalesce(CAST(CAST(s."id" AS INTEGER) AS BIGINT), 0) AS BIGINT) AS "source_group", coalesce(hashtextextended(((CAST(CAST(s."id" AS INTEGER) AS TEXT) COLLATE "C") COLLATE "C"), coalesce(CAST((date_part('epoch', CAST(CASE WHEN ((s."at" >= '0001-01-01') AND (s."at" < '10000-01-01')) THEN s."at" END AS TIMESTAMP)) * 1000000) AS BIGINT), (- 1))), coalesce(CAST((date_part('epoch', CAST(CASE WHEN ((s."at" >= '0001-01-01') AND (s."at" < '10000-01-01')) THEN s."at" END AS TIMESTAMP)) * 1000000) AS BIGINT), (- 1))) AS "key_hash"
FROM "data"."events" AS s;
-- []
