"""`turnward.testing`: a scripted model server, for tests of code that uses turnward."""

from turnward.actors.upstream.script import Reply, Request, grades
from turnward.actors.upstream.scripted import ScriptedUpstream

__all__ = ["Reply", "Request", "ScriptedUpstream", "grades"]
