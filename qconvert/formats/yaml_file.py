"""YAML from strangers. PyYAML is imported only when a file has to be read."""

from typing import Any

from qconvert.base.errors import Refusal


def parse_yaml(text: str, invalid: Refusal) -> dict[str, Any]:
    """The mapping that `text` holds, or an empty one. Raises `invalid` if it is not YAML."""
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads an object with a tag, such as `!!python/object`, as None."""

    Loader.add_multi_constructor("", lambda *_: None)
    try:
        value = yaml.load(text, Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise invalid from error
    return value if isinstance(value, dict) else {}
