flow: f
datasets:
  src: {columns: {id: text, code: text, at: timestamptz, ok: boolean, share: double, u: uuid}}
  codes: {columns: {code: text, price: 'decimal(4,2)'}}
  dst: {key: id, columns: {id: integer, code: varchar(3), price: 'decimal(4,2)', at: timestamptz, ok: boolean, share: double, u: uuid}}
rules:
  load:
    from: src
    into: dst
    max_rejected: 1
    incremental: {cursor: at}
    parameters: {least: {type: integer, default: 0}}
    steps:
      - {cast: {column: id, to: integer}, on_failure: quarantine, name: bad_id}
      - assert: id > :least
      - {lookup: {dataset: codes, match: {code: code}, take: {price: price}}, on_failure: reject}
  gate: {from: dst, checks: [{not_null: code, name: coded}, {unique: id}]}
tests:
  values are read by their types:
    rule: load
    given: &rows
      src:
        - {id: 007, code: NO, at: '2024-05-01T02:00:00+02:00', ok: no, share: 0.1, u: 550E8400-e29b-41d4-a716-446655440000}
        - {id: 8, code: 007}
        - {id: x}
        - {id: 9, code: none}
      codes: [{code: NO, price: 1.1}, {code: 007, price: 1.10}]
    expect:
      - {id: 8, code: 007, price: 1.10}
      - {id: 7, code: NO, price: 1.10, at: 2024-05-01 00:00:00Z, ok: false, share: 1e-1, u: 550e8400-e29b-41d4-a716-446655440000}
    reasons: {bad_id: 1, no_match: 1}
  a low id fails the run: {rule: load, given: *rows, parameters: {least: 7}, fails: ROWS_FAILED}
  two rejects are too many: {rule: load, given: *rows, fails: TOO_MANY_REJECTED}
  the gate wants a code: {rule: gate, given: {dst: [{id: 1}]}, checks: {coded: failed}}
