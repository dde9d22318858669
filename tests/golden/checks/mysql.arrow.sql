-- rule quality
-- {"check":[{"name":"row_count_1","kind":"row_count","warn":{"below":null,"above":null},"fail":{"below":"1","above":null}},{"name":"not_null_2","kind":"not_null","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"assert_3","kind":"assert","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"unique_4","kind":"unique","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"references_5","kind":"references","warn":{"below":null,"above":null},"fail":{"below":null,"above":"0"}},{"name":"freshness_6","kind":"freshness","warn":{"below":null,"above":"7200"},"fail":{"below":null,"above":null}},{"name":"measure_7","kind":"measure","warn":{"below":null,"above":null},"fail":{"below":"0","above":null}}]}
SELECT s.`id` AS `c0`, s.`customer` AS `c1`, s.`amount` AS `c2`, CAST(s.`at` AS CHAR) AS `c3`
FROM `data`.`orders` AS s;
-- []
SELECT s.`id` AS `c0`
FROM `data`.`customers` AS s;
-- []
