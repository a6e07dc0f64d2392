"""Permissions of output files: no wider than those of the job's inputs."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_GROUP_AND_OTHER_BITS = stat.S_IRWXG | stat.S_IRWXO


def _get_granted_bits(status: os.stat_result, output_group: int) -> int:
    """Return the permission bits that `status` grants to the members of `output_group` and to all other users."""
    other_bits = status.st_mode & stat.S_IRWXO
    group_bits = status.st_mode & stat.S_IRWXG if status.st_gid == output_group else other_bits << 3
    return group_bits | other_bits


def compute_permission_mask(input_paths: Iterable[Path], output_path: Path, output_group: int) -> int:
    """Return the permission bits that a file at `output_path`, with the group ID `output_group`, may have.

    An input counts as unreadable to users who cannot search one of its directories, unless that directory also
    contains the output. Inputs that do not exist are ignored. The owner's bits are always set.
    """
    mask = 0o777
    shared_directories = set(output_path.resolve().parents)
    for input_path in input_paths:
        with suppress(OSError):
            path = input_path.resolve()
            mask &= stat.S_IRWXU | _get_granted_bits(path.stat(), output_group)
            for directory in set(path.parents) - shared_directories:
                granted_bits = _get_granted_bits(directory.stat(), output_group)
                if not granted_bits & stat.S_IXGRP:
                    mask &= ~stat.S_IRWXG
                if not granted_bits & stat.S_IXOTH:
                    mask &= ~stat.S_IRWXO
    return mask


def set_permissions(path: Path, mode: int, group: int | None = None) -> None:
    """Set the mode of `path`, and its group ID if one is given. FAT and some network file systems have neither."""
    if group is not None and group != path.stat().st_gid:
        try:
            os.chown(path, -1, group)
        except PermissionError:  # the group bits were computed for `group`, so use those of other users
            mode = (mode & ~stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
    with suppress(PermissionError):
        path.chmod(mode)


def restrict_tree(root: Path, mask: int, group: int | None = None) -> None:
    """Clear the group and other bits that `mask` lacks in `root` and below. Readable directories stay searchable."""
    directory_mask = mask | (mask & 0o444) >> 2
    for path in [root, *root.rglob("*")]:
        cleared_bits = _GROUP_AND_OTHER_BITS & ~(directory_mask if path.is_dir() else mask)
        set_permissions(path, stat.S_IMODE(path.stat().st_mode) & ~cleared_bits, group)
