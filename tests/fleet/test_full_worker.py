"""A worker's disk is too small for a job."""

from support import models
from support.servers import Process, eventually, on_small_disk, refused


def test_a_job_that_meets_a_full_disk_goes_to_another_worker(fleet):
    (folder := fleet.folder / "small").mkdir()
    (folder / "data").mkdir()
    small = fleet.enter_context(Process(folder, ["worker"], fleet.settings, on_small_disk(folder / "data", "6m")))
    other, api = fleet.worker("--jobs", 1), fleet.server()
    small.wait_for_log("takes jobs")
    other.ready()

    def is_handed_over():
        assert api.compile(models.dense(width=1024), verify="load")["cache"] == "miss"
        return "left to another worker" in small.log.read_text()

    eventually(is_handed_over, "the small worker draws a job")
    other.process.terminate()
    other.process.wait()
    refused(api.post(models.dense(width=1024), verify="load"), "disk_full", status=507)
