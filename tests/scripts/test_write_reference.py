import runpy

from helpers import REPOSITORY_ROOT

DOCSTRING = """Do something.

Args:
    path: The first line,
        and its continuation: with a colon.
    **options: More.

Returns:
    One paragraph.

    Another paragraph.

Raises:
    InputError: If `path` is missing.

Example:
    fl_crypt.run()

Text after the sections."""

EXPECTED_MARKDOWN = """Do something.

**Arguments:**

- `path`: The first line,
  and its continuation: with a colon.
- `**options`: More.

**Returns:** One paragraph.

Another paragraph.

**Raises:**

- `InputError`: If `path` is missing.

**Example:**

```python
fl_crypt.run()
```

Text after the sections."""


def test_render_docstring_converts_google_sections():
    script = runpy.run_path(str(REPOSITORY_ROOT / "scripts/write_reference.py"))
    assert script["render_docstring"](DOCSTRING) == EXPECTED_MARKDOWN
