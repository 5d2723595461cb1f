// The Markdown that chat models write, as nodes. HTML and images stay text, and links go only to http(s).

import { keepArithmetic } from "./arithmetic.js";
import { element } from "./dom.js";
import MarkdownIt from "./vendor/markdown-it.js";

/** @import { Token } from "./vendor/markdown-it.js" */

/** A text that nests deeper is shown as it was written. The parser would drop what lies past its own limit. */
const DEEPEST = 32;
/** The escapes that are Markdown's. Others keep their backslash, as LaTeX's `\(` and `\\` need. */
const ESCAPE = /^\\[`*_~|#.+>-]/;

const parser = new MarkdownIt({ html: false, linkify: true, maxNesting: 2 * DEEPEST });
// The first two would hide a line of the reply, and the third would forget which characters were escaped.
parser.disable(["reference", "lheading", "text_join"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });
parser.validateLink = (address) => /^https?:\/\//i.test(address);
parser.normalizeLinkText = (address) => address;
parser.use(keepArithmetic);

/** @param {string} text */
export function markdown(text) {
  return nodes(parser.parse(text, {})) ?? [text];
}

/** The marks within a paragraph. @param {string} text */
export function spans(text) {
  return nodes(parser.parseInline(text, {})) ?? [text];
}

/** The parser's own renderer makes HTML, which the page never parses. @param {Token[]} tokens */
function nodes(tokens) {
  /** @type {HTMLElement[]} */
  const open = [element("div")];
  for (const token of tokens.flatMap((token) => (token.type === "inline" ? (token.children ?? []) : token))) {
    const parent = open[open.length - 1];
    if (token.nesting === 0) parent.append(leaf(token));
    else if (token.nesting < 0) open.pop();
    else if (open.push(parent.appendChild(container(token))) > DEEPEST) return null;
  }
  return [...open[0].childNodes];
}

/** @param {Token} token */
function container(token) {
  const attribute = (/** @type {string} */ name) => String(token.attrGet(name) ?? "");
  switch (token.type) {
    case "heading_open":
      // The page has the first two levels.
      return element(token.tag < "h3" ? "h3" : "h4");
    case "ordered_list_open":
      return element("ol", { start: attribute("start") || "1" });
    case "link_open": {
      const href = attribute("href");
      return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" });
    }
    default:
      return document.createElement(token.tag);
  }
}

/** @param {Token} token */
function leaf(token) {
  switch (token.type) {
    case "code_inline":
      return element("code", {}, token.content);
    case "code_block":
    case "fence":
      return element("pre", {}, token.content.replace(/\n$/, ""));
    case "hr":
      return element("hr");
    case "softbreak":
    case "hardbreak":
      return "\n";
    case "image":
      return `![${token.content}](${token.attrGet("src")})`;
    case "text_special":
      return token.info === "escape" && !ESCAPE.test(token.markup) ? token.markup : token.content;
    default:
      return token.content;
  }
}
