// Keeps each box of text at its place: at its end while the text grows, or at the word where its reader left it.
import { bookmarkOf, goToBookmark } from "./bookmarks.js";

/** A smooth scroll to the end arrives where the end was when it set out, up to so long before. */
const SMOOTH_SCROLL_MS = 1000;
/** A box's heights are rounded, and its position is not. */
const SLACK_PIXELS = 2;
const UPWARDS = ["Home", "PageUp", "ArrowUp"];

/** The `place` of a box's view. It outlives the box, so the place is still there after another view. */
export const newPlace = (isGrowing) => ({ isAtTheEnd: isGrowing, bookmark: null });

export const isAwayFromItsEnd = (box) => box.place?.isAtTheEnd === false;

/** By box, how it was when it was last at its place. */
const lastSeen = new WeakMap();
const resizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.isConnected) noticeMoves(target);
    else resizes.unobserve(target);
  }
});
addEventListener("scroll", ({ target }) => lastSeen.has(target) && noticeMoves(target), { capture: true });

// A key scrolls smoothly, and following the end once more before that begins would make it stop short.
addEventListener("keydown", ({ target, key }) => {
  if (lastSeen.has(target) && UPWARDS.includes(key)) leaveTheEnd(target);
});

function leaveTheEnd(box) {
  if (box.scrollTop === 0) return;
  box.place.isAtTheEnd = false;
  box.place.bookmark = bookmarkOf(box);
}

const endOf = (box) => box.scrollHeight - box.clientHeight;
const isAt = (box, top) => Math.abs(box.scrollTop - top) < SLACK_PIXELS;
const isRecent = (end) => performance.now() - end.time < SMOOTH_SCROLL_MS;

function remember(box) {
  const earlierEnds = lastSeen.get(box)?.ends.filter(isRecent) ?? [];
  lastSeen.set(box, {
    top: box.scrollTop,
    width: box.clientWidth,
    height: box.clientHeight,
    html: box.html,
    ends: [...earlierEnds, { top: endOf(box), time: performance.now() }],
  });
}

/** If so, a change of its position is the browser's doing, and not its reader's. */
function isLaidOutAnew(box) {
  const seen = lastSeen.get(box);
  if (!seen) return true;
  const isResized = seen.width !== box.clientWidth || seen.height !== box.clientHeight;
  const isShorter = endOf(box) < seen.ends.at(-1).top;
  return isResized || isShorter || seen.html !== box.html;
}

function goToItsPlace(box) {
  const { place } = box;
  if (!place.isAtTheEnd && place.bookmark && isLaidOutAnew(box)) {
    const isFound = goToBookmark(box, place.bookmark);
    place.isAtTheEnd = !isFound; // What was being read was taken back, so what replaces it is followed.
  }
  if (place.isAtTheEnd && !isAt(box, endOf(box))) box.scrollTop = box.scrollHeight;
  remember(box);
}

function noticeMoves(box) {
  const { top, ends } = lastSeen.get(box);
  if (isLaidOutAnew(box)) {
    goToItsPlace(box);
  } else if (box.scrollTop !== top) {
    const isAtAnEnd = ends.some((end) => isAt(box, end.top));
    box.place.isAtTheEnd = box.scrollTop > top && isAtAnEnd;
    box.place.bookmark = bookmarkOf(box);
    remember(box);
  }
}

const boxes = () => document.querySelectorAll(".passage > .text");

/** Boxes are measured only before and after the whole drawing, when the page is as it will be seen. */
export function keepingEachPlace(draw) {
  for (const box of boxes()) noticeMoves(box);
  draw();
  for (const box of boxes()) {
    if (!lastSeen.has(box)) resizes.observe(box);
    goToItsPlace(box);
  }
}
