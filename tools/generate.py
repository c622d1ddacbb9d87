"""Rewrites the files that repeat the options, from their declarations: `python -m tools.generate`."""

from pathlib import Path

from tools import browser_types, python_types, reference

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "runtime/doors/gateway/page"
PYTHON_TYPES = ROOT / "runtime/doors/python/options.py"


def generated() -> dict[Path, str]:
    """Each file, with the text that it should have."""
    declarations = PAGE / "turnward.d.ts"
    return {
        PYTHON_TYPES: python_types.module(PYTHON_TYPES),
        declarations: browser_types.declarations(declarations.read_text("utf-8")),
        PAGE / "declared.js": browser_types.page_constants(),
        ROOT / "docs/reference.md": reference.page(),
    }


def main() -> None:
    for path, text in generated().items():
        if not path.exists() or path.read_text("utf-8") != text:
            path.write_text(text, "utf-8")
            print(f"wrote {path.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
