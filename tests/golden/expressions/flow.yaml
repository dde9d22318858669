flow: expressions
datasets:
  raw:
    columns: {t: text, i: integer, m: "decimal(9,2)", f: double, d: date}
  texts:
    columns: {t: text, part: text, digits: text, found: text, hashed: text, is_file: boolean}
  numbers:
    columns: {i: bigint, ratio: "decimal(12,4)", f: double, size: text, rounded: integer}
  times:
    columns: {t: timestamp, month: date, later: date, gap: integer, made: date}
rules:
  text_functions:
    from: raw
    into: texts
    write: replace
    steps:
      - normalize_text: {column: t, trim: true, collapse_spaces: true, null_values: [N/A]}
      - derive:
          part: "split_part(t, '-', i) || substring(t, 2, 3)"
          digits: t
          found: "regex_extract(t, '([0-9]+) ?oz', 1)"
          hashed: "key_hash(t, i)"
          is_file: "ends_with(t, '.csv') or matches(t, '^file:')"
      - regex_replace: {column: digits, pattern: "[^0-9]", with: ""}
  number_functions:
    from: raw
    into: numbers
    write: replace
    parameters: {limit: {type: integer, default: 10}}
    steps:
      - derive:
          ratio: "divide(m, i, 4)"
          f: f * 2
          size: "case when i between 1 and :limit then 'small' when i in (0, -1) then null else 'large' end"
          rounded: m
          i: "greatest(i % 7, abs(i) + 1)"
      - cast: {column: rounded, to: integer, round: true}
  time_functions:
    from: raw
    into: times
    write: replace
    steps:
      - cast: {column: t, to: timestamp, formats: ["%d/%m/%Y %H:%M"]}
      - derive:
          month: "date_trunc('month', d)"
          later: "add_days(d, i)"
          gap: "days_between(d, later)"
          made: "make_date(year(d), 1, i)"
