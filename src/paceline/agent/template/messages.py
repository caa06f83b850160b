"""What an agent and a template say to each other."""

from typing import Callable, NamedTuple, Optional, Union

from ..formats import codec
from .plan import Step, UnsafeImport

# From the agent.


class Build(NamedTuple):
    command: list[str]
    steps: Optional[list[Step]]
    """None: predict them from the script's source."""
    left_out: dict[str, str]
    site: str
    """The digest of the installed packages for which `left_out` holds."""
    uses: list[str]
    own_packages: dict[str, str]
    opening: int
    trial: bool
    """The run is a measurement."""
    varying: list[str]


class CheckFreshness(NamedTuple):
    """The answer is `Fresh` or `Stale`."""


class Fork(NamedTuple):
    workers: int


# From the template.


class SiteDigest(NamedTuple):
    digest: str


class Prediction(NamedTuple):
    steps: list[Step]
    stop: str
    """Why the steps end where they do, if imports follow."""
    files: list[str]
    """The user's own that it rests on."""
    own_packages: dict[str, str]
    """The folders of those of the user's that are preloaded like libraries, by their names."""


class Loading(NamedTuple):
    module: str


class FolderMade(NamedTuple):
    """A temporary one, which the template's workers share."""

    path: str


class Built(NamedTuple):
    modules: int
    packages: list[str]
    own_module: Optional[str]


class FoundUnsafe(NamedTuple):
    unsafe_modules: dict[str, UnsafeImport]
    left_out: dict[str, str]
    seconds: float
    steps: list[Step]
    """The plan for all the rest."""
    files: list[str]


class Refusal(NamedTuple):
    """No template can serve this job."""

    reason: str
    of_any_plan: bool = False
    """Not even one that was built earlier, with fewer modules."""


class Fresh(NamedTuple):
    """No file that it was built from has changed."""


class Stale(NamedTuple):
    reason: str


class Forked(NamedTuple):
    pids: list[int]


Result = Union[SiteDigest, Prediction, FolderMade, Built, FoundUnsafe, Refusal, Stale]
FromTemplate = Union[Result, Loading, Fresh, Forked]
Request = Union[CheckFreshness, Fork]

parse_build: Callable[[object], Build] = codec.parser(Build)
parse_request: Callable[[object], Request] = codec.parser(Request)
parse_from_template: Callable[[object], FromTemplate] = codec.parser(FromTemplate)
