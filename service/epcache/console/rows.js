// Keep a table's rows from moving under the pointer or the keyboard.

const TOUCH_MILLISECONDS = 4000;

export const hasRows = (body, lines) =>
  lines.length === body.children.length && lines.every((line, n) => line === body.children[n]);

/** Puts `lines` into `body`, and keeps the keyboard's place, or else moves it to the row that took that place. */
export function arrange(body, lines) {
  const focused = body.contains(document.activeElement) && document.activeElement;
  const place = [...body.children].indexOf(focused && focused.closest("tr"));
  for (const line of lines) line.style.height = "";
  if (hasRows(body, lines)) return;
  body.replaceChildren(...lines);
  if (!focused) return;
  const next = focused.isConnected ? focused : (lines[place] ?? lines.at(-1))?.querySelector("a, button");
  (next ?? document.querySelector("h1")).focus({ preventScroll: true });
}

/** Keeps rows from shrinking until they are next arranged. */
export function holdHeights(body) {
  for (const line of body.children) line.style.height ||= `${line.getBoundingClientRect().height}px`;
}

/** Returns a function that says whether the user is pointing at `body`. */
export function watchPointer(body) {
  let touchedAt = -Infinity;
  body.addEventListener("pointerdown", ({ pointerType }) => pointerType === "touch" && (touchedAt = performance.now()));
  // After a touch, a browser has the place hovered for good.
  return () =>
    touchedAt > 0 && matchMedia("(hover: none)").matches
      ? performance.now() - touchedAt < TOUCH_MILLISECONDS
      : body.matches(":hover");
}
