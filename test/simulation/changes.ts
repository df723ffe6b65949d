// Deliberate faults, as changes to the product's source. The simulation must find each. When the code moves, point
// `file` and `right` at the new place: bundle.ts fails unless `right` occurs there exactly once.
import type { Change } from "./bundle.ts";

const tooWide = /FAULT: .* where kubelet leaves/;
const denied = /FAULT: for pod\d+, .* where kubelet gives/;

export const changes: (Change & { name: string; shows: RegExp })[] = [
  {
    name: "pods start early under default settings",
    file: "src/core/prepare/plan.ts",
    right: "(followsMapping ? 0 : undefined)",
    wrong: "0",
    shows: denied,
  },
  {
    name: "pods start early on an interrupted tree",
    file: "src/core/prepare/plan.ts",
    right: " || isInterrupted",
    wrong: "",
    shows: denied,
  },
  {
    name: "nothing is ever labelled",
    file: "src/core/prepare/plan.ts",
    right: 'return reasonsFor(situation, ["label"], matches);',
    wrong: "return [];",
    shows: /FAULT: .* must wait for the runtime to relabel/,
  },
  {
    name: "a running pod takes the volume back from the pod that has it",
    file: "src/core/prepare/plan.ts",
    right: "const isTaken = ",
    wrong: "const isTaken = false && ",
    shows: denied,
  },
  {
    name: "the mount is replaced while other pods have it",
    file: "src/core/prepare/plan-view.ts",
    right: " && others.length === 0;",
    wrong: ";",
    shows: /FAULT: the mount .* is replaced while/,
  },
  {
    name: "group 0 is mapped",
    file: "src/core/prepare/plan-view.ts",
    right: 'return "id-zero";',
    wrong: ";",
    shows: /FAULT: a mount swaps ID 0/,
  },
  {
    name: "the pod starts although the head start met wrong groups",
    file: "src/core/prepare/walking.ts",
    right: "this.#mismatched() > 0",
    wrong: "false",
    shows: /FAULT: .* ahead of a walk that has met a wrong group/,
  },
  {
    name: "a sweep is not restarted for a new user",
    file: "src/core/workers/tasks.ts",
    right: "!covers(users, usersOf(volume))",
    wrong: "false",
    shows: tooWide,
  },
];
