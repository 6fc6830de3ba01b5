"""`swarm init --clusters`."""

import re
import shlex

import pytest

from sparseloco_jax import swarm
from sparseloco_jax.swarm.opening import open_store
from tests.swarm.test_commands import TINY, command


@pytest.mark.parametrize(("flags", "quorum"), [((), 1), (("--quorum", 2), 2)])
def test_each_printed_command_has_a_key_of_its_own_that_may_seal(tmp_path, capsys, flags, quorum):
    store, keys = tmp_path / "store", tmp_path / "my keys"
    flags += "--checkpoint.directory", "kept/"
    command("init", store, *TINY, *flags, "--clusters", 3, "--key", keys / "own.pem")
    printed, log = capsys.readouterr().out, open_store(store).log
    joins = list(map(shlex.split, re.findall("sparseloco swarm join .*", printed)))
    files = [keys / words[words.index("--key") + 1] for words in joins]
    assert all(str(file) in printed and file.stat().st_mode & 0o77 == 0 for file in files)
    places = re.findall(r"--checkpoint.directory[= ](\S+)", printed)
    assert places == ["kept/cluster-1", "kept/cluster-2", "kept/cluster-3"]
    members = [log.members.table[swarm.keygen(file)] for file in files]
    assert [m.name for m in members if m.seals] == ["founder", "cluster-2", "cluster-3"]
    assert log.terms.settings.quorum == quorum


def test_too_many_clusters_are_refused_before_anything_is_written(tmp_path, capsys):
    with pytest.raises(SystemExit):
        command("init", tmp_path / "store", *TINY, "--clusters", 33)
    assert "--slots 33" in capsys.readouterr().err
    assert not (tmp_path / "store").exists()
