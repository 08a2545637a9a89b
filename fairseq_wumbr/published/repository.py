"""The files of a published model, from a local folder or from the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

from fairseq_wumbr.core.errors import WumbrError


class Repository:
    """`name` is a folder, or else a model on the Hub, whose files are fetched as they are needed.

    `revision` is a branch, tag or commit on the Hub.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self._revision = name, revision
        self._is_local = os.path.isdir(name)
        if self._is_local and revision is not None:
            raise WumbrError(
                f"--revision is for models on the Hub, and {name} is a folder; drop it"
            )
        if not self._is_local and (os.path.exists(name) or name.startswith(("/", ".", "~"))):
            raise WumbrError(f"{name} is not a folder; name the folder that has config.json")

    def find(self, file: str) -> Path | None:
        """The local path of `file`, or None if the model does not have it."""
        if not self._is_local:
            return self._download(file)
        path = Path(self.name, file)
        return path if path.is_file() else None

    def path(self, file: str) -> Path:
        """Like `find`, for a file that the model must have."""
        if path := self.find(file):
            return path
        if self._is_local:
            raise WumbrError(f"{self.name} has no {file}; give a complete copy of the model")
        raise WumbrError(
            f"cannot get {file} of {self.name} from the Hugging Face Hub; check the name and the "
            "connection, or name a folder with a copy of the model"
        )

    def table(self, file: str) -> dict[str, Any]:
        """The JSON object in `file`."""
        try:
            content = json.loads(self.path(file).read_text(encoding="utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise self.damaged(file, error) from None
        if not isinstance(content, dict):
            raise self.damaged(file, "it is not a JSON object")
        return content

    def optional_table(self, file: str) -> dict[str, Any]:
        return self.table(file) if self.find(file) else {}

    def damaged(self, file: str, why: object) -> WumbrError:
        detail = str(why).partition("\n")[0][:200]
        return WumbrError(f"cannot read {file} of {self.name} ({detail}); get that file again")

    def _download(self, file: str) -> Path | None:
        from huggingface_hub import constants, errors, hf_hub_download

        try:
            path = Path(hf_hub_download(self.name, file, revision=self._revision))
        except errors.LocalEntryNotFoundError as error:
            # A mirror of the Hub answers a bare 404 for a missing file. A failed connection must
            # not pass for that, since the file's settings would be lost.
            response = getattr(error.__cause__, "response", None)
            if constants.HF_HUB_OFFLINE or getattr(response, "status_code", None) == 404:
                return None
            raise self._unreachable(file, error) from None
        except errors.EntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise WumbrError(
                f"{self.name} is gated; accept its terms on the Hugging Face Hub, and set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise WumbrError(f"{self.name} has no --revision {self._revision}; check it") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise WumbrError(
                f"{self.name} is neither a folder nor a model on the Hugging Face Hub; check the "
                "name, and set HF_TOKEN for a private model"
            ) from None
        except OSError as error:
            raise self._unreachable(file, error) from None
        # The cache keeps each commit's files in a folder of that name. All must be from one commit.
        self._revision = path.parents[file.count("/")].name
        return path

    def _unreachable(self, file: str, error: Exception) -> WumbrError:
        detail = str(error.__cause__ or error).partition("\n")[0][:200]
        return WumbrError(
            f"cannot get {file} of {self.name} from the Hugging Face Hub ({detail}); check the "
            "name and the connection, set HF_HUB_OFFLINE=1 to use a cached copy, or name a folder"
        )
