"""Finds loops across an agent's steps, by asking whether it still learns anything.

`harnesses` takes off what an agent's program wraps around its work, and `signs` reads what is left. `moves`
turns each step into fingerprints, `trail` keeps those since a person last spoke, and `stuck` judges them.
`memory` carries a trail from one request to the next, and `review` runs it all over a recording.
"""
