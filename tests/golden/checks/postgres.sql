-- rule quality
-- {"check":[{"name":"row_count_1","kind":"row_count","warn":{"below":null,"above":null},"fail":{"below":"1","above":null}},{"name":"not_null_2","kind":"not_null","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"assert_3","kind":"assert","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"unique_4","kind":"unique","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"references_5","kind":"references","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"freshness_6","kind":"freshness","warn":{"below":null,"above":"7200"},"fail":{"below":null,"above":null}},{"name":"measure_7","kind":"measure","warn":{"below":null,"above":null},"fail":{"below":"0","above":null}}]}
SELECT (CAST(s."c0" AS TEXT) COLLATE "C") AS "c0", (CAST(s."c1" AS TEXT) COLLATE "C") AS "c1", (CAST(s."c2" AS TEXT) COLLATE "C") AS "c2", (CAST(s."c3" AS TEXT) COLLATE "C") AS "c3", (CAST(s."c4" AS TEXT) COLLATE "C") AS "c4", (CAST(s."c5" AS TEXT) COLLATE "C") AS "c5", CASE WHEN (s."c7" = 0) THEN (CAST((CAST(date_part('epoch', date_trunc('second', CAST(CAST($1 AS TIMESTAMP) AS TIMESTAMP))) AS BIGINT) - CAST(date_part('epoch', date_trunc('second', CAST(s."c6" AS TIMESTAMP))) AS BIGINT)) AS TEXT) COLLATE "C") END AS "c6", CASE WHEN (s."c9" = 0) THEN (CAST(CAST(s."c8" AS DECIMAL(21,2)) AS TEXT) COLLATE "C") END AS "c7"
FROM (
SELECT count(*) AS "c0", count(s."c0") AS "c1", count(s."c1") AS "c2", count(s."c2") AS "c3", count(s."c3") AS "c4", count(s."c4") AS "c5", max(s."c5") AS "c6", count(s."c6") AS "c7", sum(s."c7") AS "c8", count(s."c8") AS "c9"
FROM (
SELECT CASE WHEN (TRUE IS TRUE) THEN 1 END AS "c0", CASE WHEN ((TRUE IS TRUE) AND ((NOT ((s."v1" IS NULL) OR (s."v3" IS NULL))) IS NOT TRUE)) THEN 1 END AS "c1", CASE WHEN (((s."v3" <> CAST($2 AS INTEGER)) IS TRUE) AND (CASE WHEN ((NOT (s."v4" <> 'NaN')) IS NOT TRUE) THEN (s."v8" > CAST($3 AS DECIMAL(9,2))) END IS NOT TRUE)) THEN 1 END AS "c2", CASE WHEN ((TRUE IS TRUE) AND (FALSE OR ((s."v1" IS NOT NULL) AND (count(*) OVER (PARTITION BY s."v1", s."v55") > 1)))) THEN 1 END AS "c3", CASE WHEN ((TRUE IS TRUE) AND (FALSE OR ((CAST(s."v3" AS BIGINT) IS NOT NULL) AND (j0."c0" IS NULL)))) THEN 1 END AS "c4", CASE WHEN ((TRUE IS TRUE) AND (s."v17" <= (CAST($4 AS TIMESTAMP) + make_interval(0, 0, 0, CAST(1 AS INTEGER))))) THEN s."v17" END AS "c5", CASE WHEN ((NOT ((s."v10" >= '0001-01-01') AND (s."v10" < '10000-01-01'))) AND TRUE) THEN 1 END AS "c6", CASE WHEN (TRUE IS TRUE) THEN s."v8" END AS "c7", CASE WHEN ((NOT (s."v4" <> 'NaN')) AND TRUE) THEN 1 END AS "c8"
FROM (
SELECT CAST(s."id" AS INTEGER) AS "v1", CAST(s."customer" AS INTEGER) AS "v3", s."amount" AS "v4", CAST(CASE WHEN (s."amount" <> 'NaN') THEN s."amount" END AS DECIMAL(9,2)) AS "v8", s."at" AS "v10", CAST(CASE WHEN ((s."at" >= '0001-01-01') AND (s."at" < '10000-01-01')) THEN s."at" END AS TIMESTAMP) AS "v17", (TRUE IS TRUE) AS "v55"
FROM "data"."orders" AS s OFFSET '0'
) AS s
LEFT JOIN (
SELECT s."c0" AS "c0"
FROM (
SELECT CAST(s."id" AS BIGINT) AS "c0"
FROM "data"."customers" AS s
) AS s
GROUP BY s."c0" OFFSET '0'
) AS j0 ON (TRUE AND (j0."c0" = CAST(s."v3" AS BIGINT)))
) AS s OFFSET '0'
) AS s;
-- [Now, Value("0"), Value("0.00"), Now]
