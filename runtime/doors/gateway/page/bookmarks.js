// Says which word is at the top of a box, and finds it again after the text has been laid out anew.
// A word is known by how many letters and digits come before it, since Markdown and its HTML have the same.

const LINK_ADDRESS = /\]\((?:[^\s()]|\([^\s()]{0,200}\)){1,2000}(?: "[^"\n]{0,200}")?\)/;
const FENCE = /^ {0,12}(?:```|~~~).*/;
const ITEM_NUMBER = /\d{1,9}[.)] /;
/** Markdown does not show these as text, so they are never counted. */
const MARKUP = [LINK_ADDRESS, FENCE, ITEM_NUMBER].map((pattern) => pattern.source).join("|");
const WORD = new RegExp(`${MARKUP}|(?<word>[\\p{L}\\p{N}]{1,20})`, "gmu");

function wordsOf(box) {
  const words = [];
  const nodes = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  let letters = 0;
  for (let node = nodes.nextNode(); node; node = nodes.nextNode()) {
    for (const { index, groups } of node.textContent.matchAll(WORD)) {
      if (!groups.word) continue;
      words.push({ node, index, letters });
      letters += groups.word.length;
    }
  }
  return words;
}

/** In pixels below the top of the box. */
function depthOf({ node, index }, box) {
  const range = new Range();
  range.setStart(node, index);
  range.setEnd(node, index + 1);
  return range.getBoundingClientRect().top - box.getBoundingClientRect().top;
}

/** The first word that is far enough on, or else the last. By halves, since measuring each would be slow. */
function firstOf(words, isFarEnough) {
  let low = 0;
  let high = words.length - 1;
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (isFarEnough(words[middle])) high = middle;
    else low = middle + 1;
  }
  return words[low];
}

/** Null at the very top, and in a text with no words. */
export function bookmarkOf(box) {
  const word = box.scrollTop > 0 && firstOf(wordsOf(box), (one) => depthOf(one, box) >= 0);
  return word ? { letters: word.letters, depth: depthOf(word, box) } : null;
}

/** False if the text now ends before that word. */
export function goToBookmark(box, { letters, depth }) {
  const word = firstOf(wordsOf(box), (one) => one.letters >= letters);
  if (!word || word.letters < letters) return false;
  box.scrollTop += depthOf(word, box) - depth;
  return true;
}
