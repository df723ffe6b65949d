import { readFileSync } from "node:fs";
import { describe, expect, it } from "vitest";
import { assertTransition, transitions } from "../../src/core/jobs/task.ts";
import { projectRoot } from "../support/run.ts";
import { rows } from "./plans/rows.ts";
import { faultsIn } from "./plans/table.ts";

describe("the plan for a volume", () => {
  it.each(rows)("%s", (_, situation, expected) => {
    expect(faultsIn(situation, expected)).toEqual([]);
  });
});

describe("a volume's state", () => {
  const task = { occasion: "start", pods: [{ state: { is: "held" } }] };
  const states = Object.keys(transitions);

  it("changes only as docs/architecture.md draws it", () => {
    const drawn = readFileSync(`${projectRoot}docs/architecture.md`, "utf8").matchAll(/^ +(\w+) --> (\w+)/gm);
    const isAllowed = (from, to) => {
      try {
        assertTransition({ ...task, phase: { is: from } }, { is: to });
        return true;
      } catch {
        return false;
      }
    };
    const allowed = states.flatMap((from) =>
      states.filter((to) => isAllowed(from, to)).map((to) => `${from} ${to}`),
    );
    expect(allowed.sort()).toEqual(Array.from(drawn, ([, from, to]) => `${from} ${to}`).sort());
  });

  it.each([
    ["idle", "walking", task, "cannot go from idle to walking"],
    ["planning", "remounting", { ...task, pods: [{ state: { is: "running", since: 1 } }] }, "never replaced"],
    ["walking", "sweeping", { ...task, occasion: "request" }, "only when its walk has ended"],
  ])(
    "refuses to break an invariant from %s to %s, with an error that lets kubelet try again",
    (from, to, next, words) => {
      expect(() => assertTransition({ ...next, phase: { is: from } }, { is: to })).toThrow(
        expect.objectContaining({ code: "unavailable", message: expect.stringContaining(words) }),
      );
    },
  );
});
