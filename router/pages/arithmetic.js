// A plug-in for markdown-it. CommonMark reads the stars of `2**3 + 4**2` and `a*b*c` as emphasis, and drops them.

/** @import { MarkdownIt } from "./vendor/markdown-it.js" */

const AFTER_OPERAND = /(?:[)\]}%°]|[\p{L}\p{N}][!'"|._]*)$/u;
const BEFORE_OPERAND = /^[\p{L}\p{N}($√]/u;
/** The scripts that put no space around bold text. */
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{scx=Thai}]/u;
/** CommonMark does not end the bold text of `**Note:**this`, which models often write. */
const AFTER_LABEL = /[:：。！？）]$/;
/** Emphasis on the start of a word, as in `**A**pple`: what comes before its last stars, and after them. */
const WORD_START = /(?:^|[\s(])(\*+)[\p{L}\p{N}]+$/u;
const WORD_REST = /^(?:\p{L}{2,}|s)(?![\p{L}*])/u;
/** How far to look on each side, which keeps the work linear. */
const CONTEXT = 40;

/** Stars that follow an operand begin no emphasis, and those between two end none. @param {MarkdownIt} parser */
export function keepArithmetic(parser) {
  parser.inline.State = class extends parser.inline.State {
    /** @param {number} start @param {boolean} canSplitWord */
    scanDelims(start, canSplitWord) {
      const run = super.scanDelims(start, canSplitWord);
      const before = this.src.slice(Math.max(0, start - CONTEXT), start);
      const after = this.src.slice(start + run.length, start + run.length + CONTEXT);
      if (this.src[start] !== "*") return run;
      if (run.length === 2 && AFTER_LABEL.test(before)) return { ...run, can_close: true };
      if (run.length > 1 && UNSPACED.test(before.slice(-1) + after.slice(0, 1))) return run;
      if (!AFTER_OPERAND.test(before)) return run;
      const endsWordStart = before.match(WORD_START)?.[1].length === run.length && WORD_REST.test(after);
      return { ...run, can_open: false, can_close: run.can_close && (endsWordStart || !BEFORE_OPERAND.test(after)) };
    }
  };
}
