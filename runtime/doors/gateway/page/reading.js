// Keeps what is being read in the playground where it is on the screen, while things above it grow.
import { isAwayFromItsEnd, keepingEachPlace } from "./places.js";

let beingRead = null;

function passageAt(node) {
  if (!(node instanceof Element)) return null;
  return node.closest(".text") ?? node.closest(".candidate")?.querySelector(".text") ?? null;
}

for (const glance of ["pointermove", "wheel"]) {
  addEventListener(glance, ({ target }) => {
    beingRead = passageAt(target) ?? beingRead;
  });
}

// Whoever changes the language or the theme, or stops the turn, goes on reading.
for (const choice of ["pointerdown", "focusin", "keydown"]) {
  addEventListener(choice, ({ target }) => {
    const readsOn = target instanceof Element && target.closest("header, #stop");
    if (!readsOn) beingRead = passageAt(target);
  });
}

// A passage that scrolls to anywhere but its end was scrolled by its reader.
addEventListener(
  "scroll",
  ({ target }) => {
    if (isAwayFromItsEnd(target)) beingRead = passageAt(target);
  },
  { capture: true },
);

function isInView(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return node.isConnected && bottom > 0 && top < innerHeight;
}

function anchor() {
  if (beingRead && isInView(beingRead)) return beingRead;
  const isWriting = document.activeElement?.closest("form");
  if (!scrollY || isWriting) return null;
  return passageAt(document.elementFromPoint(innerWidth / 2, innerHeight / 2));
}

export function keepingThePlace(draw) {
  const node = anchor();
  const top = node?.getBoundingClientRect().top;
  keepingEachPlace(draw);
  const moved = node?.isConnected ? Math.round(node.getBoundingClientRect().top - top) : 0;
  const { style } = document.documentElement;
  if (moved > 0)
    style.minHeight = `${scrollY + moved + innerHeight}px`; // A short page could not scroll so far.
  else if (!scrollY) style.minHeight = "";
  if (moved) scrollBy(0, moved);
}
