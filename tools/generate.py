"""Rewrites the files that repeat the options, from their declarations: `python -m tools.generate`."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from tools import browser_types, python_types, reference
from turnward.protocol import commands, settings
from turnward.protocol.options import Offer, description_of, options_in

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "runtime/doors/gateway/page"
PYTHON_TYPES = ROOT / "runtime/doors/python/options.py"
BROWSER_TYPES = PAGE / "turnward.d.ts"
PLACES = {
    Offer.PER_TURN: [settings.Settings],
    Offer.AT_RUN_TIME: [
        settings.Settings,
        *commands.SECTIONS.values(),
        settings.VerifierSettings,
        settings.ProxySettings,
    ],
    Offer.TO_SELECT: [settings.VerifySettings],
    Offer.TO_VERIFY_ANSWER: [settings.VerifySettings],
    Offer.AS_FLAG: [settings.VerifySettings],
    Offer.TO_PROXY: [commands.Generating],
    Offer.TO_MCP: [commands.Opening],
}
"""For each mark, the structs in which some door looks for it."""


def require_marks_in_place(struct: type[Struct]) -> None:
    """A mark that no door looks for would only make the reference untrue."""
    for name, option in options_in(struct).items():
        if not description_of(struct, name):  # It is a copy, which has the marks of its original.
            continue
        for offer in option.offers:
            if offer is Offer.TO_PROXY and Offer.PER_TURN in option.offers:
                continue  # `Generating` has a copy of it.
            if not any(options_in(place).get(name) == option for place in PLACES[offer]):
                places = " or ".join(place.__name__ for place in PLACES[offer])
                raise ValueError(
                    f"{offer.name} does nothing on {struct.__name__}.{name}. It goes in {places}."
                )


def generated() -> Iterator[tuple[Path, str]]:
    """Each file, with the text that it should have.

    The reference imports the Python API, and so the Python types. Those come first, in case they are stale.
    """
    for struct in [*python_types.NAMES, *reference.COMMANDS]:
        require_marks_in_place(struct)
    yield PYTHON_TYPES, python_types.module(PYTHON_TYPES)
    yield BROWSER_TYPES, browser_types.declarations(BROWSER_TYPES.read_text("utf-8"))
    yield PAGE / "declared.js", browser_types.page_constants()
    yield ROOT / "docs/reference.md", reference.page()


def main() -> None:
    for path, text in generated():
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")
            print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
