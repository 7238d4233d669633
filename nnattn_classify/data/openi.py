"""The Open-i chest X-ray reports as distributed: an archive of XML files, or those files extracted."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from nnattn_classify.data.examples import Collection, Example
from nnattn_classify.data.images import find_images
from nnattn_core.errors import InputError, Problems
from nnattn_core.files import list_directory
from nnattn_core.progress import print_status

LAYOUT = "Open-i"
ARCHIVE, REPORT_DIRECTORY = "NLMCXR_reports.tgz", "ecgen-radiology"
MAX_REPORT_BYTES = 2**20
SECTIONS = ("FINDINGS", "IMPRESSION")


def find_openi_reports(path: Path) -> Path | None:
    if path.is_file():
        return path if path.name.lower().endswith((".tgz", ".tar.gz", ".tar", ".xml")) else None
    for source in (path / REPORT_DIRECTORY, path / Path(ARCHIVE).stem / REPORT_DIRECTORY, path / ARCHIVE):
        if source.exists():
            return source
    first_xml = next((file for file in list_directory(path) if file.suffix.lower() == ".xml"), None)
    return path if first_xml and b"<eCitation" in _read_report_bytes(first_xml) else None


def _read_report_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_REPORT_BYTES)


def _iterate_documents(source: Path) -> Iterator[tuple[str, bytes]]:
    if source.is_dir() or source.suffix.lower() == ".xml":
        files = list_directory(source) if source.is_dir() else [source]
        yield from ((str(file), _read_report_bytes(file)) for file in files if file.suffix.lower() == ".xml")
        return
    try:
        with tarfile.open(source) as archive:
            for member in archive:
                if member.isfile() and re.fullmatch(r"[^.].*\.xml", Path(member.name).name):
                    yield f"{source}, {member.name}", archive.extractfile(member).read(MAX_REPORT_BYTES)  # type: ignore[union-attr]
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(source, f"is a truncated or corrupt archive ({error})", "download it again") from error


def read_openi(path: Path, source: Path, problems: Problems, labelled: bool, images: bool) -> Collection:
    """Return a case for each report, with its first image if the images are extracted next to the reports."""
    root = path if path.is_dir() and path.name != REPORT_DIRECTORY else path.parent
    files = {file.stem: file for file in find_images(root) if file.name.startswith("CXR")} if images else {}
    cases, report_count = [], 0
    for location, content in _iterate_documents(source):
        report_count += 1
        with problems.collect_errors():
            case = _parse_report(location, content, files)
            if case.report and (case.labels or not labelled) and (case.image or not files):
                cases.append(case)
    if not cases:
        problems.raise_any()
        raise InputError(source, "contains no Open-i report", f"give {ARCHIVE}, or its {REPORT_DIRECTORY} directory")
    if skipped_count := report_count - len(cases):
        required = ", ".join(["text", *["MeSH terms"] * labelled, *["an image"] * bool(files)])
        print_status(f"Excluding {skipped_count} of {report_count} reports, which lack one of: {required}.")
    return Collection(root, LAYOUT, cases, multi_label=True, source=source)


def _parse_report(location: str, content: bytes, files: dict[str, Path]) -> Example:
    try:
        record = ElementTree.fromstring(content)
    except ElementTree.ParseError as error:
        raise InputError(location, f"is not valid XML ({error})", "download it again") from error
    if (uid := record.find("uId")) is None or not (name := uid.get("id")):
        raise InputError(location, "is not an Open-i report: it has no uId", "keep other XML files elsewhere")
    sections = {part.get("Label"): (part.text or "").strip() for part in record.iter("AbstractText")}
    # A term is a heading with qualifiers, as in "Opacity/lung/base/left".
    headings = [" ".join((term.text or "").split("/")[0].split()) for term in record.iterfind("MeSH/major")]
    labels = ["No Finding" if heading == "normal" else heading for heading in headings if heading != "No Indexing"]
    image_ids = tuple(part.get("id", "") for part in record.iter("parentImage"))
    image = next(filter(None, map(files.get, image_ids)), None)
    report = " ".join(filter(None, map(sections.get, SECTIONS)))
    return Example(name, image, tuple(filter(None, labels)), name, report, other_names=image_ids)
