from qconvert.base.errors import Refusal
from qconvert.verification.guard import guard
from qconvert.verification.subject import open_subject


def guard_errors(path):
    """The checks for which a run that had written `path` would be refused."""
    try:
        guard([open_subject(path)])
    except Refusal as refused:
        return [problem.check for problem in refused.problems]
    return []
