"""The fixed set of error codes that a client may send, and the server's message for each.

An exception's text can contain file names and patient ids, so it never leaves the client.
"""

from enum import IntEnum


class ErrorCode(IntEnum):
    """The cause of a client's failure. The numbers are transmitted; Flower uses those below 100."""

    # After these, the client cannot continue the run, so the server stops it.
    REJECTED = 100
    INVALID_NODE_CONFIG = 101
    CLASS_NOT_ALLOWED = 102
    LOCATION_NOT_ALLOWED = 103
    MODEL_OPTION_NOT_ALLOWED = 104
    DATA_PATH_NOT_ALLOWED = 105
    SECURE_AGGREGATION_REQUIRED = 106
    DP_REQUIRED = 107
    STATE_LOST = 108
    PINNED_DATA_LOST = 109
    PRIVACY_BUDGET_EXHAUSTED = 110
    PRIVACY_LEDGER_LOST = 111
    NOT_COVERED_BY_DP = 112
    DP_NEEDS_CLASSES = 113
    DP_NEEDS_PIXEL_RANGE = 114

    # After these, the client is excluded from one step.
    UNEXPECTED_EXCEPTION = 200
    OUT_OF_MEMORY = 201
    DISK_FULL = 202
    WRITE_FAILED = 203
    DATA_NOT_FOUND = 204
    DATA_UNREADABLE = 205
    DATA_SETTINGS_MISMATCH = 206
    PIXEL_RANGE_MISMATCH = 207
    DEVICE_UNAVAILABLE = 208
    MODEL_UNAVAILABLE = 209
    MODEL_MISMATCH = 210
    UPDATE_DIVERGED = 211
    SECURE_AGGREGATION_FAILED = 212
    KEYSTORE_UNUSABLE = 213
    INVALID_REQUEST = 214
    WORKER_KILLED = 215
    WORKER_CRASHED = 216

    @property
    def is_fatal(self) -> bool:
        """Whether the server must stop the run instead of continuing without the client."""
        return self < ErrorCode.UNEXPECTED_EXCEPTION

    @property
    def message(self) -> str:
        """The cause and the remedy, for the server's log and results."""
        return _MESSAGES[self]


_SEE_LOG = "its own log has the details"
_USE_ALLOW = "its log names the setting, which its operator can accept with `fl-crypt site --allow`"

_MESSAGES = {
    ErrorCode.REJECTED: f"it rejects the job; {_SEE_LOG}",
    ErrorCode.INVALID_NODE_CONFIG: (
        "its node config is invalid, or its partition-id is not below federation.clients;"
        f" {_SEE_LOG}"
    ),
    ErrorCode.CLASS_NOT_ALLOWED: f"this site does not accept a `_target_` class; {_USE_ALLOW}",
    ErrorCode.LOCATION_NOT_ALLOWED: (
        f"this site does not accept a path, URL or hub repository in the job; {_USE_ALLOW}"
    ),
    ErrorCode.MODEL_OPTION_NOT_ALLOWED: (
        "this site does not accept model.options that name files; remove checkpoint_path,"
        " cache_dir, pretrained_cfg and pretrained_cfg_overlay"
    ),
    ErrorCode.DATA_PATH_NOT_ALLOWED: (
        "this site does not read a job's data.path; start it with `fl-crypt site --data-path`"
    ),
    ErrorCode.SECURE_AGGREGATION_REQUIRED: (
        "this site requires secure aggregation; set federation.secure=true"
    ),
    ErrorCode.DP_REQUIRED: (
        "this site requires privacy=dp_sgd, with privacy.epsilon at most its --max-epsilon and"
        " privacy.delta at most 1e-5"
    ),
    ErrorCode.STATE_LOST: (
        "its state from earlier rounds is lost or damaged; restore RUN/private/clients, or at a"
        " site the `runs` directory in its keystore"
    ),
    ErrorCode.PINNED_DATA_LOST: (
        "the decoded data that the run started with is not in its cache directory, or its files"
        " changed before they were rescaled; `fl-crypt resume` decodes the data again, and"
        " continues if it is unchanged"
    ),
    ErrorCode.PRIVACY_BUDGET_EXHAUSTED: (
        "another round would exceed its privacy budget; raise privacy.epsilon on resume, or lower"
        " federation.rounds"
    ),
    ErrorCode.PRIVACY_LEDGER_LOST: (
        "its privacy ledger is lost or damaged; restore the `runs` directory in its keystore"
    ),
    ErrorCode.NOT_COVERED_BY_DP: (
        f"the epsilon of privacy=dp_sgd would not cover this job's settings; {_SEE_LOG}"
    ),
    ErrorCode.DP_NEEDS_CLASSES: (
        "under privacy=dp_sgd the class list is a public input; set data.source.classes"
    ),
    ErrorCode.DP_NEEDS_PIXEL_RANGE: (
        "under privacy=dp_sgd the pixel range is a public input; set data.source.pixel_range"
    ),
    ErrorCode.UNEXPECTED_EXCEPTION: f"it raised an exception; {_SEE_LOG}",
    ErrorCode.OUT_OF_MEMORY: (
        "it ran out of memory; free some, or lower train.batch_size or model.image_size"
    ),
    ErrorCode.DISK_FULL: "its disk is full; free space for its cache directory and its keystore",
    ErrorCode.WRITE_FAILED: "it could not write a file; its own log has the path and the cause",
    ErrorCode.DATA_NOT_FOUND: "its data path does not exist; check --data-path or data.path",
    ErrorCode.DATA_UNREADABLE: (
        "its data cannot be read: a file is damaged, or the layout does not match data.source;"
        " `fl-crypt data` on its machine names the cause"
    ),
    ErrorCode.DATA_SETTINGS_MISMATCH: (
        "its data does not fit the job's data or partition settings, such as data.train_size and"
        f" data.test_size; {_SEE_LOG}"
    ),
    ErrorCode.PIXEL_RANGE_MISMATCH: (
        "its images cannot be scaled to the other sites' pixel range; export all sites' images at"
        " one bit depth, or set data.source.pixel_range"
    ),
    ErrorCode.DEVICE_UNAVAILABLE: "it cannot use the job's device; set device=auto",
    ErrorCode.MODEL_UNAVAILABLE: (
        f"it cannot build the model; check model.name and its --model-path; {_SEE_LOG}"
    ),
    ErrorCode.MODEL_MISMATCH: (
        "its copy of model.name has other weights than the server's; install the same checkpoint"
    ),
    ErrorCode.UPDATE_DIVERGED: (
        "its values hold NaN or infinity, or are too large for secure aggregation: training may"
        " have diverged; lower train.lr"
    ),
    ErrorCode.SECURE_AGGREGATION_FAILED: (
        "it rejected a step of secure aggregation that was repeated, out of order, or for too few"
        f" clients; {_SEE_LOG}"
    ),
    ErrorCode.KEYSTORE_UNUSABLE: f"its keystore is damaged or not accessible; {_SEE_LOG}",
    ErrorCode.INVALID_REQUEST: (
        "it cannot parse the request; install the same fl-crypt version on the server and the sites"
    ),
    ErrorCode.WORKER_KILLED: (
        "its worker process was killed by SIGKILL, as happens when its machine runs out of memory"
    ),
    ErrorCode.WORKER_CRASHED: f"its worker process crashed; {_SEE_LOG}",
}
