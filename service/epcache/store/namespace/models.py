"""The named models of one namespace. A version holds its source until it is deleted."""

import itertools
import re
from collections import defaultdict
from typing import Any

from sqlalchemy import Connection, String, bindparam, delete, func, insert, select

from epcache.domain.bundle_layout import models_of
from epcache.store.index import holds
from epcache.store.index.records import read_known
from epcache.store.index.schema import blobs, fleet_tasks, snapshot_digests, version_results
from epcache.store.index.schema import model_aliases as aliases
from epcache.store.index.schema import model_versions as versions
from epcache.store.index.search import labels_of, matches
from epcache.store.namespace.releases import Alias, find_alias, move_alias
from epcache.store.store import Store
from epcache_base.digests import digest_of
from epcache_base.problems import Problem, listing
from epcache_client.protocol.builds import File, Source
from epcache_client.protocol.layout import source_layout
from epcache_client.protocol.manifest import Actor
from epcache_client.protocol.models import AliasTarget, BundlePublication, Credits, Defaults, ModelVersion, Publication
from epcache_client.protocol.names import LATEST, is_digest, split_reference
from epcache_client.protocol.spec import BundleOptions

# Built once, since that takes longer than running them, and each machine's request does.
_OF_MODEL = {"namespace": bindparam("namespace", type_=String), "name": bindparam("name", type_=String)}
_NEWEST = select(versions.c.version).filter_by(**_OF_MODEL).order_by(versions.c.created_at.desc()).limit(1)
_ALIASES = select(aliases).filter_by(**_OF_MODEL)
_VERSION = select(versions).filter_by(**_OF_MODEL, version=bindparam("version"))


class Models:
    def __init__(self, store: Store, namespace: str, actor: Actor | None = None) -> None:
        self._actor = actor
        self._store = store
        self._database = store.database
        self._namespace = namespace

    def publish(self, name: str, version: str, publication: Publication | BundlePublication) -> ModelVersion:
        """Name files that are stored and held. Publishing the same files again changes only how it is served.

        Raises `version_exists` if the version has other files, or is an alias.
        """
        split_reference(f"{name}:{version}")
        if version == LATEST:
            raise Problem("invalid_request", f"Give a version, as in {name}:1. {LATEST!r} is an alias.")
        row = {"namespace": self._namespace, "name": name, "version": version}
        source, folder = _stored_source(publication)
        options = publication.model_dump(mode="json", include=set(Defaults.model_fields), exclude_defaults=True)
        defaults = {"defaults": options, "device_source": publication.device_source} | folder
        defaults["credits"] = publication.model_dump(include=set(Credits.model_fields), exclude_none=True)
        digests = publication.digests()
        with self._database.write() as connection:
            if self._is_alias(connection, name, version):
                raise Problem("version_exists", f"{name}:{version} is an alias. Choose another version.")
            existing = connection.scalar(select(versions.c.source).filter_by(**row))
            if existing not in (None, source):
                raise Problem(
                    "version_exists",
                    f"{name}:{version} has other files, and machines may have cached them. Choose a new version.",
                )
            if existing:
                connection.execute(versions.update().filter_by(**row).values(defaults))
            else:
                stored = select(blobs.c.digest, blobs.c.size).filter_by(namespace=self._namespace)
                stored = stored.where(blobs.c.digest.in_(digests))
                sizes = {source["model"]: 0} | {each.digest: each.size for each in connection.execute(stored)}
                content = {"source": source, "sizes": sizes, **defaults, "created_at": self._database.now()}
                connection.execute(insert(versions), row | content)
            holds.hold(connection, self._namespace, f"model:{name}:{version}", digests)
            holds.release(connection, self._namespace, holds.UPLOAD, digests)
            for alias in publication.aliases:
                current = find_alias(connection, self._namespace, name, alias)
                if not (current and current.version == version):  # a push that is repeated ends no rollout
                    self._point(connection, name, alias, AliasTarget(version=version))
            return self._get(connection, name, version)

    def point(self, name: str, alias: str, target: AliasTarget) -> ModelVersion:
        """Make or move an alias. The version may itself be an alias, which is followed now and not later."""
        split_reference(f"{name}:{alias}")
        with self._database.write() as connection:
            version = self._get(connection, name, target.version).version
            if target.percent < 100 and not self._is_alias(connection, name, alias):
                detail = f"{name}:{alias} has no version yet for the other machines. Make it without a percentage."
                raise Problem("invalid_request", detail)
            self._point(connection, name, alias, target.model_copy(update={"version": version}))
            return self._get(connection, name, version)

    def get(self, reference: str) -> ModelVersion:
        """Return the version that `NAME:TAG` stands for. Raises `not_found`."""
        with self._database.read() as connection:
            return self._get(connection, *split_reference(reference))

    def names(self, like: str | None = None) -> list[str]:
        """Return the name of each model; with `like`, of those that have it in any case."""
        query = select(versions.c.name).filter_by(namespace=self._namespace).distinct()
        if like:
            query = query.where(func.lower(versions.c.name) == like.lower())
        with self._database.read() as connection:
            return sorted(connection.scalars(query))

    def for_building(self, reference: str | None) -> ModelVersion | None:
        """Return a version as `get` does, or None for digests. Raises `newer_store` if it has unknown defaults."""
        if not reference or is_digest(reference):
            return None
        with self._database.read() as connection:
            row, pointers = self._find(connection, *split_reference(reference))
        unknown = read_known(BundleOptions, row.folder["options"])[1] if row.folder else []
        if unknown := unknown + read_known(Defaults, row.defaults)[1]:
            detail = f"A newer epcache gave {reference} the defaults {listing(unknown)}. Upgrade, or push it again."
            raise Problem("newer_store", detail)
        return _described(row, pointers)

    def page(
        self, limit: int, after: str | None, name: str | None = None, search: str = "", *, by_number: bool = False
    ) -> list[ModelVersion]:
        """Return the versions that follow `after`, by name and version; with `name`, only that model's.

        Versions are compared as text, or with `by_number` so that 2 comes before 10.
        """
        order = _by_number if by_number else lambda version: [version]
        last_name, last_version = split_reference(after) if after else ("", "")
        names = select(versions.c.name).filter_by(namespace=self._namespace).where(versions.c.name >= last_name)
        if name:
            names = names.filter_by(name=split_reference(name)[0])
        names = names.distinct().order_by(versions.c.name).limit(None if search else limit + 1)
        own = select(versions).filter_by(namespace=self._namespace).where(versions.c.name.in_(names))
        set_aliases: dict[str, dict[str, Alias]] = defaultdict(dict)
        found: list[ModelVersion] = []
        with self._database.read() as connection:
            pointing = select(aliases).filter_by(namespace=self._namespace).where(aliases.c.name.in_(names))
            for alias in connection.execute(pointing):
                set_aliases[alias.name][alias.alias] = Alias.of(alias)
            all_rows = connection.execute(own.order_by(versions.c.name, versions.c.created_at)).all()
        for each, group in itertools.groupby(all_rows, lambda row: row.name):
            rows = list(group)
            pointers = _following(each, rows[-1].version) | set_aliases[each]
            for row in sorted(rows, key=lambda row: order(row.version)):
                is_later = each != last_name or order(row.version) > order(last_version)
                if is_later and matches(search, _labels(row, pointers)):
                    found.append(_described(row, pointers))
                if len(found) == limit:
                    return found
        return found

    def delete(self, reference: str) -> None:
        """Delete an alias, or a version. Raises `pinned` if an alias points to it. Its artifacts stay until evicted."""
        name, tag = split_reference(reference)
        if ":" not in reference:
            raise Problem("invalid_request", f"Say which version or alias to delete, as in {name}:1.")
        model = {"namespace": self._namespace, "name": name}
        with self._database.write() as connection:
            if self._is_alias(connection, name, tag):
                self._point(connection, name, tag, None)
                return
            if self._get(connection, name, tag).version != tag:
                raise Problem("invalid_request", f"{LATEST!r} stands for the newest version. Delete that by its name.")
            points_here = (aliases.c.version == tag) | (aliases.c.candidate == tag)
            if pointing := connection.scalars(select(aliases.c.alias).filter_by(**model).where(points_here)).all():
                raise Problem("pinned", f"{listing(pointing)} points to {name}:{tag}. Move or delete the alias first.")
            for table in (versions, version_results, fleet_tasks, snapshot_digests):
                connection.execute(delete(table).filter_by(**model, version=tag))
            holds.release(connection, self._namespace, f"model:{name}:{tag}")
        self._store.collector.collect()

    def _point(self, connection: Connection, name: str, alias: str, target: AliasTarget | None) -> None:
        model = {"namespace": self._namespace, "name": name}
        if connection.scalar(select(versions.c.version).filter_by(**model, version=alias)):
            raise Problem("version_exists", f"{name}:{alias} is a version, and cannot be moved. Choose another alias.")
        move_alias(connection, self._database.now(), model | {"alias": alias}, target, self._actor)

    def _is_alias(self, connection: Connection, name: str, alias: str) -> bool:
        row = select(aliases).filter_by(namespace=self._namespace, name=name, alias=alias)
        return connection.execute(row).first() is not None

    def _pointers(self, connection: Connection, name: str) -> dict[str, Alias]:
        model = {"namespace": self._namespace, "name": name}
        pointers = _following(name, version) if (version := connection.scalar(_NEWEST, model)) else {}
        return pointers | {row.alias: Alias.of(row) for row in connection.execute(_ALIASES, model)}

    def _get(self, connection: Connection, name: str, tag: str) -> ModelVersion:
        return _described(*self._find(connection, name, tag))

    def _find(self, connection: Connection, name: str, tag: str) -> tuple[Any, dict[str, Alias]]:
        pointers = self._pointers(connection, name)
        model = {"namespace": self._namespace, "name": name}
        if row := connection.execute(
            _VERSION, model | {"version": pointers[tag].version if tag in pointers else tag}
        ).first():
            return row, pointers
        if not pointers:
            raise Problem("not_found", f"There is no model named {name!r}. Add it with `epcache model push`.")
        recent = connection.scalars(_NEWEST.limit(9), model)
        raise Problem("not_found", f"{name} has no version or alias {tag!r}. It has {listing([*pointers, *recent])}.")


def _following(name: str, newest: str) -> dict[str, Alias]:
    return {LATEST: Alias(name, LATEST, newest, None, None)}


def _by_number(version: str) -> list[Any]:
    """Return a key in which each run of digits counts as a number."""
    parts = re.split("([0-9]+)", version)
    return [[int(part) if position % 2 else part for position, part in enumerate(parts)], version]


def _labels(row: Any, pointers: dict[str, Alias]) -> list[str]:
    own = [alias for alias, each in pointers.items() if each.version == row.version]
    return [*(f"{row.name}:{tag}" for tag in (row.version, *own)), labels_of(row.defaults)]


def _stored_source(publication: Publication | BundlePublication) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the value of the column `source`, and for a bundle, the column `folder`."""
    # Only if there is any, or an earlier release's version would seem to have other files when it is pushed again.
    inputs = {"samples": publication.samples} | ({"calibration": data} if (data := publication.calibration) else {})
    if isinstance(publication, Publication):
        return {"model": publication.model, "files": publication.files, **inputs}, {}
    models_of(publication)
    files, options = publication.kept_files(), publication.values_of(BundleOptions)
    options.pop("omit", None)
    # The digest tells whether a later push has the same files.
    source = {"model": digest_of(files), "files": {}, **inputs}
    return source, {"folder": {"files": files, "options": options}}


def _described(row: Any, pointers: dict[str, Alias]) -> ModelVersion:
    own = sorted(alias for alias, each in pointers.items() if each.version == row.version)
    paths = row.folder["files"] if row.folder else source_layout(row.source["model"], row.source["files"])
    files = [
        File(name=path, size=row.sizes[each], sha256=each, url=f"/v1/sources/{each}?model={row.name}:{row.version}")
        for path, each in paths.items()
    ]
    stored = {"source": read_known(Source, row.source)[0], "defaults": read_known(Defaults, row.defaults)[0]}
    if row.folder:
        stored["source"] = read_known(Source, row.source | {"files": paths})[0]
        stored["bundle"] = read_known(BundleOptions, row.folder["options"])[0]
    shown = {"aliases": own, "files": files, "calibration_files": len(row.source.get("calibration", ()))}
    moving = {
        alias: each.terms.percent for alias, each in pointers.items() if each.terms and each.candidate == row.version
    }
    shown |= {"rollouts": moving, "device_source": bool(row.device_source)}
    return ModelVersion.model_validate({**(row.credits or {}), **row._asdict(), **stored, **shown})
