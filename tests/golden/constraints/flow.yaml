# The test gives these columns narrower types in the database, such as char(3), an enum and a 4-byte float.
flow: constraints
datasets:
  raw_items:
    columns: &columns
      {code: varchar(2), size: text, ratio: double, seen: timestamptz, price: "decimal(9,2)", quantity: integer,
       note: text, digest: binary, flag: smallint, details: json, reference: uuid}
  items: {key: [code], columns: *columns}
rules:
  copy: {from: raw_items, into: items, on_misfit: warn}
