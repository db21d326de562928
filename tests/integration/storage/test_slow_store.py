import contextlib
import http.client
import time
from urllib.parse import urlsplit

from slurm_ci.config.storage import Storage
from slurm_ci.storage import bucket, multipart
from tests.support.s3 import KEYS, Handler, serving

READ_SECONDS = 3


class SlowToComplete(Handler):
    """In front of MinIO, and silent for a while when asked to join the parts."""

    def forward(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.command == "POST" and "uploadId" in self.path:
            time.sleep(READ_SECONDS + 1)
        with contextlib.closing(http.client.HTTPConnection(self.server.store)) as onward:
            onward.request(self.command, self.path, body, dict(self.headers))
            answer = onward.getresponse()
            self.reply(answer.status, answer.read(), {"ETag": answer.headers["ETag"]})

    do_POST = do_PUT = do_DELETE = forward


def test_completing_an_upload_may_outlast_the_usual_read_timeout(s3, monkeypatch):
    monkeypatch.setattr(bucket, "READ_SECONDS", READ_SECONDS)
    monkeypatch.setattr(multipart, "PART_BYTES", 5 << 20)
    data = bytes(6 << 20)
    with serving(SlowToComplete) as front:
        front.store = urlsplit(s3.minio.endpoint).netloc
        settings = Storage.model_validate(s3.config | {"endpoint": front.url})
        uploads = multipart.Uploads(bucket.Bucket(settings, KEYS))
        uploads.stream("ci/model.pt", "application/octet-stream", len(data), [data])
    assert (s3.read("model.pt"), s3.unfinished()) == (data, [])
