# For the dirty beers table of https://github.com/BigDaMa/raha, loaded as text.
flow: beers
datasets:
  dirty:
    columns: {index: text, id: text, beer_name: text, style: text, ounces: text, abv: text, ibu: text,
              brewery_id: text, brewery_name: text, city: text, state: text}
  beers:
    key: [beer_id]
    columns:
      beer_id: integer not null
      beer_name: text not null
      style: text not null
      ounces: decimal(4,1) not null
      abv: decimal(4,3) not null
      ibu: integer
      brewery_id: integer not null
      brewery_name: text not null
      city: text not null
      state: varchar(2) not null
rules:
  clean_beers:
    from: dirty
    into: beers
    steps:
      - derive:
          beer_id: cast(id as integer)
          ounces: cast(coalesce(regex_extract(ounces, '^\d+(\.\d+)?', 0), ounces) as decimal(4,1))
      # In this table `0.05%` is a typo for the fraction 0.05, so the value is not divided by 100.
      - regex_replace: {column: abv, pattern: "%$", with: ""}
      - cast: {column: abv, to: "decimal(4,3)", round: true}
      - cast: {columns: [ibu, brewery_id], to: integer, null_values: [N/A]}
      - name: state_from_city
        derive:
          city_state: case when state is null then regex_extract(city, ' ([A-Z]{2})$', 1) end
          city: case when city_state is null then city else substring(city, 1, length(city) - 3) end
          state: coalesce(state, city_state)
      - assert: abv > 0 and abv <= 0.2
        name: bad_abv
        on_failure: quarantine
      - assert: style is not null
        name: no_style
        on_failure: quarantine
