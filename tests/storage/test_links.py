"""Paths with symbolic links that change meanwhile, as Lightning's `last.ckpt` does."""

import os

from disks import intercepted

from tensorkeep.storage import locate


def test_a_link_may_be_removed_while_its_path_is_resolved(tmp_path):
    (link := tmp_path / "last.ckpt").symlink_to("epoch=1.ckpt")

    def remove_first(name, real, path):
        link.unlink()
        return real(path)

    with intercepted(["readlink"], remove_first):
        assert locate(link).path == str(link)
    assert not os.path.lexists(link)
