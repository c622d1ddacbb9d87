// Keeps a box at the end of its growing text, until its reader scrolls it up.

/** By box that is being followed, its scroll position when it was last at its end. */
const ends = new WeakMap();

/** The heights are rounded, and the position is not. */
export const isAtItsEnd = (box) => box.scrollHeight - box.scrollTop - box.clientHeight < 2;

// The browser itself moves a box up when it gets larger, but that leaves it at its end.
addEventListener(
  "scroll",
  ({ target }) => {
    if (target instanceof Element && ends.has(target) && isAtItsEnd(target))
      ends.set(target, target.scrollTop);
  },
  { capture: true },
);

/** A box also leaves its end when it gets smaller, so what counts is whether it was moved up. */
function isFollowed(box, isGrowing) {
  if (!ends.has(box)) return isGrowing && isAtItsEnd(box);
  return box.scrollTop >= ends.get(box) || isAtItsEnd(box);
}

/** The last words are followed too, though the text has stopped growing by the time that they are drawn. */
export function followingTheText(box, isGrowing, draw) {
  const follows = isFollowed(box, isGrowing);
  draw();
  if (follows) box.scrollTop = box.scrollHeight;
  if (follows && isGrowing) ends.set(box, box.scrollTop);
  else ends.delete(box);
}
