-- rule import
-- {"write":{"steps":[{"name":"source","kind":"source","lookup":null},{"name":"target","kind":"target","lookup":null}],"stages":[{"columns":[],"tally":{"lookup":null,"grouped_by":null,"outcomes":[{"step":0,"effect":"quarantine","column":"id","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"quarantine","column":"note","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"quarantine","column":"is_paid","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"quarantine","column":"amount","cause":"does_not_fit","reason":"does_not_fit"},{"step":0,"effect":"quarantine","column":"day","cause":"does_not_fit","reason":"does_not_fit"},{"step":1,"effect":"quarantine","column":"id","cause":"null_value","reason":"null_value"}],"warnings":[],"unique":[]},"import":null}]}}
SELECT s.`id` AS `c0`, s.`note` AS `c1`, s.`is_paid` AS `c2`, s.`amount` AS `c3`, CAST(s.`day` AS CHAR) AS `c4`
FROM `data`.`remote_orders` AS s;
-- []
