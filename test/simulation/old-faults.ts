// Faults that a released version had, as changes to today's source. The simulation must find each.
const tooWide = /FAULT: .* where kubelet leaves/;
const denied = /FAULT: for pod\d+, /;

export const oldFaults = [
  {
    name: "a stale mark makes a start walk after kubelet has finished",
    file: "core/prepare/reading.ts",
    right: "const isFinished = hasChanged &&",
    wrong: "const isFinished = false &&",
    shows: tooWide,
  },
  {
    name: "entries that a walk never saw count as leftovers",
    file: "core/prepare/walking.ts",
    right: "if (missedEntries) return",
    wrong: "if (false) return",
    shows: denied,
  },
  {
    name: "a second publish walks as if its pod did not run",
    file: "core/workers/workers.ts",
    right: 'facts.since === undefined ? "start" : "republish"',
    wrong: '"start"',
    shows: /FAULT: /,
  },
  {
    name: "a sweep spares any entry that has changed, whoever owns it",
    file: "core/prepare/situations.ts",
    right: "    users,\n    usersAhead:",
    wrong: "    users: undefined,\n    usersAhead:",
    shows: denied,
  },
  {
    name: "a sweep undoes what its pod has done",
    file: "core/prepare/walking.ts",
    right: "nodeTime + this.#skewMs - clockTickMs",
    wrong: "Number.MAX_SAFE_INTEGER",
    shows: tooWide,
  },
  {
    name: "a sweep is not put on record",
    file: "core/prepare/walking.ts",
    right: "if (isOver() || !(await this.#setMark())) return;",
    wrong: "if (isOver()) return;\n    this.#marked ??= Promise.resolve(true);",
    shows: /FAULT: /,
  },
  {
    name: "a walk regroups the disk under a pod that runs on a mapping",
    file: "core/prepare/plan-view.ts",
    right: "const peer = pods.others.find(",
    wrong: "const peer = [].find(",
    shows: denied,
  },
];
