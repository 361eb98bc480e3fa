"""Puts the working folder in the cluster's bucket, unless it is there already."""

import tempfile

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError
from rich.filesize import decimal

from batchgang.aws.errors import error_code, is_denied
from batchgang.aws.session import Aws
from batchgang.notices import Notices
from batchgang.submit.archive import code_key, pack
from batchgang.submit.folder import Listing
from batchgang_runtime.model.phrases import count

# On some instance types boto3 would take awscrt's engine, which bypasses our client's settings.
TRANSFER = TransferConfig(preferred_transfer_client="classic")


def upload_folder(aws: Aws, bucket: str, listing: Listing, notices: Notices) -> str:
    """Returns its key."""
    what = f"{count(listing.files, 'file')}, {decimal(listing.size)}"
    key = hash_folder(listing, notices)
    if _exists(aws, bucket, key):
        notices.say(f"the folder is unchanged since an earlier upload ({what})")
        return key
    with tempfile.TemporaryFile(prefix="batchgang-") as file:
        with notices.progress("packing", listing.size) as advance:
            key = pack(listing, file, advance)
        size = file.tell()
        file.seek(0)
        with notices.progress("uploading", size) as advance:
            aws.s3.upload_fileobj(file, bucket, key, Callback=advance, Config=TRANSFER)
    notices.say(f"uploaded the folder ({what})")
    return key


def hash_folder(listing: Listing, notices: Notices) -> str:
    with notices.progress("reading", listing.size) as advance:
        return code_key(listing, advance)


def _exists(aws: Aws, bucket: str, key: str) -> bool:
    try:
        aws.s3.head_object(Bucket=bucket, Key=key)
    except ClientError as error:
        # The answer to HEAD has no body, so S3's reason comes out only in the upload.
        if error_code(error) in ("400", "404") or is_denied(error):
            return False
        raise
    return True
