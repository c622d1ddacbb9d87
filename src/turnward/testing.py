"""`turnward.testing`: a scripted model server, for tests of code that uses turnward."""

from turnward.runtime.testing import Reply, Request, ScriptedUpstream, grades

__all__ = ["Reply", "Request", "ScriptedUpstream", "grades"]
