import pytest

from pico_ray.formats.readers import ReadOptions, read_records


@pytest.fixture
def read(tmp_path):
    """Writes a file, if given its content, and reads its records."""

    def read(name, content=None, purpose="tag", **options):
        path = tmp_path / name
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_records([str(path)], ReadOptions(purpose, **options)))

    return read
