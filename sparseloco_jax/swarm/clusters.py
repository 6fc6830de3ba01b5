"""A private swarm: one owner's clusters, each of which may seal, and so train on alone."""

from pathlib import Path

from sparseloco_jax.swarm import founder, key_files


def admit_clusters(store: str, swarm_id: str, count: int, key: Path | None) -> list[Path]:
    """Makes a key beside the founder's for each cluster after the first. Gives their files."""
    folder = (key or key_files.default_path()).parent
    files = {f"cluster-{n}": folder / f"swarm-{swarm_id[:8]}-{n}.pem" for n in range(2, count + 1)}
    names: dict[str, str | None] = {founder.keygen(file): name for name, file in files.items()}
    founder.admit_all(store, names, key, seals=True)
    return list(files.values())
