flow: f
datasets:
  src: {columns: {id: integer, t: text}}
  side: {columns: {id: integer, u: text}}
  dst: {key: id, columns: {id: integer, t: text, u: text}}
rules:
  r:
    from: src
    into: dst
    steps:
      - {assert: length(t) > 1, on_failure: quarantine}
      - lookup: {dataset: side, match: {id: id}, take: {u: u}}
