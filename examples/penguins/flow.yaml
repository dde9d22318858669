# For penguins_raw.csv of https://github.com/allisonhorst/palmerpenguins, loaded as text.
flow: penguins
datasets:
  penguins_raw:
    columns: {studyName: text, Individual ID: text, Species: text, Island: text, Culmen Length (mm): text,
              Culmen Depth (mm): text, Flipper Length (mm): text, Body Mass (g): text, Sex: text, Date Egg: text,
              Clutch Completion: text, Delta 13 C (o/oo): text}
  penguins:
    key: [study_name, individual_id]
    columns:
      study_name: varchar(10) not null
      individual_id: varchar(10) not null
      species: text not null
      island: text not null
      bill_length_mm: decimal(4,1)
      bill_depth_mm: decimal(4,1)
      flipper_length_mm: integer
      body_mass_g: integer
      sex: text
      year: integer not null
      egg_date: date not null
      clutch_complete: boolean not null
      delta_13c: decimal(6,3)
rules:
  type_penguins:
    from: penguins_raw
    into: penguins
    steps:
      - normalize_text:
          columns: [studyName, Individual ID, Species, Island, Culmen Length (mm), Culmen Depth (mm),
                    Flipper Length (mm), Body Mass (g), Sex, Date Egg, Clutch Completion, Delta 13 C (o/oo)]
          null_values: [NA]
      - cast: {column: Delta 13 C (o/oo), to: "decimal(6,3)", round: true}
      - derive:
          study_name: studyName
          individual_id: Individual ID
          species: split_part(Species, ' ', 1)
          island: Island
          bill_length_mm: cast("Culmen Length (mm)" as decimal(4,1))
          bill_depth_mm: cast("Culmen Depth (mm)" as decimal(4,1))
          flipper_length_mm: cast("Flipper Length (mm)" as integer)
          body_mass_g: cast("Body Mass (g)" as integer)
          sex: lower(Sex)
          egg_date: cast("Date Egg" as date)
          year: year(egg_date)
          clutch_complete: cast("Clutch Completion" as boolean)
          delta_13c: Delta 13 C (o/oo)
      - assert: body_mass_g is not null
        name: weighed
        on_failure: warn
