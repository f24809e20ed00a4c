"""Real Chromium, which fails a test on a script error, a refused policy, or a request to anywhere else."""

import base64
import contextlib

from playwright.sync_api import expect, sync_playwright

from support.infrastructure import program

expect.set_options(timeout=120_000)
_DROP = """files => {
  const dataTransfer = new DataTransfer();
  for (const [name, text] of files) {
    dataTransfer.items.add(new File([Uint8Array.from(atob(text), (each) => each.charCodeAt(0))], name));
  }
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


@contextlib.contextmanager
def chromium():
    path = program("chromium", "the chromium package")
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
    with (
        sync_playwright() as driver,
        contextlib.closing(driver.chromium.launch(executable_path=path, args=offline)) as it,
    ):
        yield it


@contextlib.contextmanager
def visit(browser, server, where="", **settings):
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **settings) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda said: said.type == "error" and "Failed to load" not in said.text and faults.append(said)
        )
        page.on("request", lambda sent: server.url in sent.url or faults.append(sent))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        page.goto(f"{server.url}/#/{where}")
        yield page
    assert faults == []


def drop(page, files):
    expect(page.get_by_text("Drop an ONNX model")).to_be_visible()
    page.evaluate(_DROP, [[name, base64.b64encode(content).decode()] for name, content in files.items()])


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(name)


def copied(page, language):
    page.get_by_text(language, exact=True).click()
    button(page, f"Copy the {language} lines").click()
    expect(button(page, f"Copy the {language} lines")).to_have_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def downloaded(page, label, folder):
    with page.expect_download() as started:
        button(page, label).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path
