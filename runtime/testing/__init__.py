"""What `turnward.testing` offers. Nothing else in turnward imports it."""
