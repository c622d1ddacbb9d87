"""`turnward eval`: whether choosing among samples pays, on questions with known answers."""
