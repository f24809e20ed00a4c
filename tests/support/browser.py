"""Real Chromium and Firefox, which fail a test on a script error, a refused policy, or a request to anywhere else."""

import base64
import contextlib

import pytest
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
_DROP_FOLDER = """folder => {
  const entryOf = ({name, inside, text}) => ({
    name, isFile: !inside, isDirectory: Boolean(inside),
    file: (resolve) => resolve(new File([Uint8Array.from(atob(text), (each) => each.charCodeAt(0))], name)),
    createReader: () => ({readEntries: (resolve) => resolve(inside.splice(0, 2).map(entryOf))}),
  });
  const items = [{kind: "file", webkitGetAsEntry: () => entryOf(folder), getAsFile: () => null}];
  dispatchEvent(Object.assign(new Event("drop"), {dataTransfer: {items}}));
}"""
BROWSERS = ["chromium", "firefox"]
# For what browsers do each in their own way: files, downloads, the clipboard, focus, the pointer and layout.
in_every_browser = pytest.mark.browsers(*BROWSERS)
_LAUNCHES = {
    "chromium": {
        "args": ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
    },
    # Debian's build, over WebDriver BiDi. It looks up no name, so it reaches nothing but the tests' own addresses.
    "firefox": {
        "channel": "moz-firefox",
        "firefox_user_prefs": {
            "network.dns.disabled": True,
            "network.proxy.type": 0,
            "toolkit.telemetry.enabled": False,
            # Fewer processes and frames, which are most of what a visit costs.
            "fission.autostart": False,
            "dom.ipc.processPrelaunch.enabled": False,
            "extensions.webextensions.remote": False,
            "network.process.enabled": False,
            "browser.newtab.preload": False,
            "browser.cache.disk.enable": False,
            "toolkit.cosmeticAnimations.enabled": False,
            "layout.frame_rate": 20,
        },
    },
}


@contextlib.contextmanager
def launched(name):
    package = "firefox-esr" if name == "firefox" else "chromium-headless-shell"
    path = program(package, f"the {package} package")
    with (
        sync_playwright() as driver,
        contextlib.closing(getattr(driver, name).launch(executable_path=path, **_LAUNCHES[name])) as browser,
    ):
        yield browser


def is_chromium(browser):
    return browser.browser_type.name == "chromium"


@contextlib.contextmanager
def visit(browser, server, where="", **settings):
    faults = []
    permissions = ["clipboard-read", "clipboard-write"] if is_chromium(browser) else []
    with browser.new_context(permissions=permissions, **settings) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on(
            "console", lambda said: said.type == "error" and "Failed to load" not in said.text and faults.append(said)
        )
        page.on("request", lambda sent: server.url in sent.url or faults.append(sent))
        page.on("dialog", lambda dialog: _confirm(page, dialog) if dialog.type == "confirm" else faults.append(dialog))
        page.questions = []
        page.goto(f"{server.url}/#/{where}")
        try:
            yield page
        except BaseException:
            print(page.locator("body").inner_text(), faults)
            raise
    assert faults == []


def _confirm(page, dialog):
    page.questions.append(dialog.message)
    dialog.accept()


def drop_folder(page, folder):
    """Only Chromium lets a test drag from the disk. In Firefox, the page gets stand-ins for the folder's entries."""
    zone = page.get_by_text("Drop an ONNX model")
    expect(zone).to_be_visible()
    if is_chromium(page.context.browser):
        zone.scroll_into_view_if_needed()
        box, session = zone.bounding_box(), page.context.new_cdp_session(page)
        data = {"items": [], "files": [str(folder)], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            session.send("Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 5, "y": box["y"] + 5, "data": data})
    else:
        page.evaluate(_DROP_FOLDER, _entry(folder))
    settled(page)


def _entry(path):
    inside = [_entry(each) for each in path.iterdir() if not each.is_symlink()] if path.is_dir() else None
    return {
        "name": path.name,
        "inside": inside,
        "text": inside is None and base64.b64encode(path.read_bytes()).decode(),
    }


def drop(page, files):
    expect(page.get_by_text("Drop an ONNX model")).to_be_visible()
    page.evaluate(_DROP, [[name, base64.b64encode(content).decode()] for name, content in files.items()])
    settled(page)


def settled(page):
    """Waits until the page has dealt with what it was given."""
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name).click()
    expect(page.get_by_role("heading", level=1)).to_contain_text(name)


def copied(page, language):
    page.get_by_text(language, exact=True).click()
    button(page, f"Copy the {language} lines").click()
    expect(button(page, f"Copy the {language} lines")).to_have_text("Copied")
    if not is_chromium(page.context.browser):  # Firefox lets no page read the clipboard unasked
        return page.evaluate("getSelection().toString()")
    return page.evaluate("navigator.clipboard.readText()")


def downloaded(scope, label, folder):
    with getattr(scope, "page", scope).expect_download() as started:
        button(scope, label).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path
