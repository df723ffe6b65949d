import fc from "fast-check";
import { expect, it } from "vitest";
import { Standing } from "../../src/adapters/csi/standing.ts";
import { sized } from "../support/run.ts";

const noPods = { cause: "unreadable-pods", message: "403" } as const;
const refusal = { cause: "refused-publish", message: "outside allowedPaths" } as const;
const outOfSight = { cause: "mounts-out-of-sight", message: "another namespace" } as const;

function setUp() {
  const clock = { seconds: 0 };
  const standing = new Standing(() => clock.seconds * 1000);
  /** Ticks each second, and returns the times at which the standing changed. */
  function run(seconds: number, hindrance?): number[] {
    const changes = [];
    for (const end = clock.seconds + seconds; clock.seconds < end; clock.seconds++) {
      const before = Boolean(standing.reason);
      standing.tick(hindrance);
      if (Boolean(standing.reason) !== before) changes.push(clock.seconds);
    }
    return changes;
  }
  return { clock, standing, run };
}

it("stands aside once pods have been unreadable for 30 s, and not for shorter outages", () => {
  const { run } = setUp();
  expect([run(30, noPods), run(1), run(30, noPods), run(39)].flat()).toEqual([]);
  expect([run(100, noPods), run(100)]).toEqual([[130], [204]]);
});

it("stays aside while the cause comes and goes", () => {
  const { run, standing } = setUp();
  run(31, noPods);
  for (let round = 0; round < 50; round++) expect([run(3), run(1, noPods)].flat()).toEqual([]);
  expect(standing.reason).toEqual(noPods);
});

it("waits twice as long after each relapse, and forgets relapses after five quiet minutes", () => {
  const { run, clock } = setUp();
  const calmAfterOutage = (quietSeconds: number) => {
    run(31, noPods);
    const endedAt = clock.seconds - 1;
    return run(quietSeconds)[0] - endedAt;
  };
  expect([70, 70, 70, 70, 70, 400, 70].map(calmAfterOutage)).toEqual([5, 10, 20, 40, 60, 60, 5]);
});

it("takes no notice of a refusal that kubelet does not try again", () => {
  const { run, standing } = setUp();
  standing.refused("target", refusal);
  expect([run(300), standing.hindrances]).toEqual([[], []]);
});

it("stands aside at once for a mount that is out of sight, and comes back", () => {
  const { run, standing } = setUp();
  standing.refused("target", outOfSight);
  expect(standing.reason).toEqual(outOfSight);
  standing.passed("target");
  expect(run(60)).toEqual([5]);
});

it("lets through every pod that it would refuse for ever, however far kubelet has backed off", () => {
  const pod = fc.record({
    firstTry: fc.nat(600),
    pause: fc.constantFrom(1, 2, 8, 32, 64, 122),
    cause: fc.constantFrom(refusal, outOfSight),
  });
  fc.assert(
    fc.property(fc.array(pod, { maxLength: 6 }), (plans) => {
      const { clock, standing, run } = setUp();
      const waiting = new Set(
        plans.map((plan, at) => ({ ...plan, target: `${at}`, nextTry: plan.firstTry })),
      );
      for (; clock.seconds < 1500; run(1)) {
        for (const pod of waiting) {
          expect(clock.seconds - pod.firstTry).toBeLessThanOrEqual(Math.max(63, 3 * pod.pause));
          if (clock.seconds < pod.nextTry) continue;
          if (standing.reason) {
            standing.passed(pod.target);
            waiting.delete(pod);
          } else {
            standing.refused(pod.target, pod.cause);
            Object.assign(pod, { nextTry: clock.seconds + pod.pause, pause: Math.min(2 * pod.pause, 122) });
          }
        }
      }
      expect([waiting.size, standing.reason]).toEqual([0, undefined]);
    }),
    { seed: 19, numRuns: sized(30, 3000) },
  );
});
