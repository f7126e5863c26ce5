import json

import pytest

from tensorkeep.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, *more, status=0):
        assert main([*line.split(), *map(str, more)]) == status
        out, err = capsys.readouterr()
        assert err.count("\n") <= 1 or not status
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return run
