-- rule quality
-- {"check":[{"name":"row_count_1","kind":"row_count","warn":{"below":null,"above":null},"fail":{"below":"1","above":null}},{"name":"not_null_2","kind":"not_null","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"assert_3","kind":"assert","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"unique_4","kind":"unique","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"references_5","kind":"references","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"freshness_6","kind":"freshness","warn":{"below":null,"above":"7200"},"fail":{"below":null,"above":null}},{"name":"measure_7","kind":"measure","warn":{"below":null,"above":null},"fail":{"below":"0","above":null}}]}
SELECT CAST(s.`c0` AS CHAR) AS `c0`, CAST(s.`c1` AS CHAR) AS `c1`, CAST(s.`c2` AS CHAR) AS `c2`, CAST(s.`c3` AS CHAR) AS `c3`, CAST(s.`c4` AS CHAR) AS `c4`, CAST(s.`c5` AS CHAR) AS `c5`, CASE WHEN (s.`c7` = 0) THEN CAST((to_seconds(CAST(? AS DATETIME(6))) - to_seconds(s.`c6`)) AS CHAR) END AS `c6`, CAST(CAST(s.`c8` AS DECIMAL(21,2)) AS CHAR) AS `c7`
FROM (
SELECT count(*) AS `c0`, count(s.`c0`) AS `c1`, count(s.`c1`) AS `c2`, count(s.`c2`) AS `c3`, count(s.`c3`) AS `c4`, count(s.`c4`) AS `c5`, max(s.`c5`) AS `c6`, count(s.`c6`) AS `c7`, sum(s.`c7`) AS `c8`
FROM (
SELECT CASE WHEN (TRUE IS TRUE) THEN 1 END AS `c0`, CASE WHEN ((TRUE IS TRUE) AND ((NOT ((s.`v1` IS NULL) OR (s.`v3` IS NULL))) IS NOT TRUE)) THEN 1 END AS `c1`, CASE WHEN (((s.`v3` <> CAST(left(?, 1) AS SIGNED)) IS TRUE) AND ((s.`v5` > CAST(left(?, 4) AS DECIMAL(9,2))) IS NOT TRUE)) THEN 1 END AS `c2`, CASE WHEN ((TRUE IS TRUE) AND (FALSE OR ((s.`v1` IS NOT NULL) AND (count(*) OVER (PARTITION BY s.`v1`, s.`v77`) > 1)))) THEN 1 END AS `c3`, CASE WHEN ((TRUE IS TRUE) AND (FALSE OR ((CAST(s.`v3` AS SIGNED) IS NOT NULL) AND (s.`v90` IS NULL)))) THEN 1 END AS `c4`, s.`v105` AS `c5`, CASE WHEN ((NOT s.`v42`) AND TRUE) THEN 1 END AS `c6`, CASE WHEN (TRUE IS TRUE) THEN s.`v5` END AS `c7`
FROM (
SELECT CAST(s.`id` AS SIGNED) AS `v1`, CAST(s.`customer` AS SIGNED) AS `v3`, CAST(s.`amount` AS DECIMAL(9,2)) AS `v5`, ((((year(s.`at`) * month(s.`at`)) * dayofmonth(s.`at`)) > 0) AND ((dayofmonth(s.`at`) <= 28) OR (dayofmonth(s.`at`) <= CASE WHEN (month(s.`at`) = 2) THEN CASE WHEN ((mod(year(s.`at`), 4) = 0) AND ((mod(year(s.`at`), 100) > 0) OR (mod(year(s.`at`), 400) = 0))) THEN 29 ELSE 28 END ELSE CASE WHEN (month(s.`at`) IN (4, 6, 9, 11)) THEN 30 ELSE 31 END END))) AS `v42`, (TRUE IS TRUE) AS `v77`, j0.`c0` AS `v90`, CASE WHEN ((TRUE IS TRUE) AND (CASE WHEN ((((year(s.`at`) * month(s.`at`)) * dayofmonth(s.`at`)) > 0) AND ((dayofmonth(s.`at`) <= 28) OR (dayofmonth(s.`at`) <= CASE WHEN (month(s.`at`) = 2) THEN CASE WHEN ((mod(year(s.`at`), 4) = 0) AND ((mod(year(s.`at`), 100) > 0) OR (mod(year(s.`at`), 400) = 0))) THEN 29 ELSE 28 END ELSE CASE WHEN (month(s.`at`) IN (4, 6, 9, 11)) THEN 30 ELSE 31 END END))) THEN s.`at` END <= adddate(CAST(CAST(? AS DATETIME(6)) AS DATETIME(6)), 1))) THEN CASE WHEN ((((year(s.`at`) * month(s.`at`)) * dayofmonth(s.`at`)) > 0) AND ((dayofmonth(s.`at`) <= 28) OR (dayofmonth(s.`at`) <= CASE WHEN (month(s.`at`) = 2) THEN CASE WHEN ((mod(year(s.`at`), 4) = 0) AND ((mod(year(s.`at`), 100) > 0) OR (mod(year(s.`at`), 400) = 0))) THEN 29 ELSE 28 END ELSE CASE WHEN (month(s.`at`) IN (4, 6, 9, 11)) THEN 30 ELSE 31 END END))) THEN s.`at` END END AS `v105`
FROM `data`.`orders` AS s
LEFT JOIN (
SELECT s.`c0` AS `c0`
FROM (
SELECT CAST(s.`id` AS SIGNED) AS `c0`
FROM `data`.`customers` AS s
) AS s
GROUP BY s.`c0` LIMIT 18446744073709551615
) AS j0 ON (TRUE AND (j0.`c0` = CAST(CAST(s.`customer` AS SIGNED) AS SIGNED))) LIMIT 18446744073709551615
) AS s
) AS s LIMIT 18446744073709551615
) AS s;
-- [Now, Value("0"), Value("0.00"), Now]
