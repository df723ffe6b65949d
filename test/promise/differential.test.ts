// The promise to pods, on random histories. Another VOLREADY_SEED gives others.
import { it } from "vitest";
import { type Profile, type ProfileName, profileNames, profiles } from "../csi/profiles.ts";
import { describeWith, disk, program } from "../support/needs.ts";
import { sized } from "../support/run.ts";
import { randomHistories, readOnlyEntriesChangeHands } from "./history.ts";
import { noCoverage, play, shortestStory } from "./play.ts";

const seed = Number(process.env.VOLREADY_SEED ?? 1);
/** The histories of a batch share a daemon, which takes longer to start than they take to play. */
const batch = 80;

const fastStarts = { backgroundAfterSeconds: 0.01, idmap: "group" };

function withDriver(profile: ProfileName, proxy: object) {
  const isFast = proxy === fastStarts;
  const { stagesAt }: Profile = profiles[profile];
  return {
    when: `with a driver that ${profile}, and ${isFast ? "fast starts" : "default settings"}`,
    count: sized(8, 20),
    proxy,
    profile,
    covers: isFast && stagesAt ? ["mapped"] : [],
  };
}

const settings = [
  { when: "with default settings", count: sized(40, 10_000), proxy: {}, covers: ["cutShort"] },
  {
    when: "once the sweep after a head start has ended",
    count: sized(20, 1000),
    proxy: { backgroundAfterSeconds: 0.01 },
    covers: ["early"],
  },
  {
    when: "once the sweep of a mapped group has ended",
    count: sized(20, 1000),
    proxy: { idmap: "group" },
    covers: ["mapped"],
  },
  {
    when: "once the sweep has ended, with a head start and mapped owners",
    count: sized(20, 1000),
    proxy: { backgroundAfterSeconds: 0.01, idmap: "group-and-owner" },
    covers: ["early", "mapped"],
  },
  ...profileNames.flatMap((profile) => [withDriver(profile, {}), withDriver(profile, fastStarts)]),
];

describeWith(
  [disk("xfs"), disk("ext4"), program("chattr", "openssl")],
  "a pod has at least kubelet's access, and nothing private is wider",
  () => {
    for (const [index, { when, count, proxy, profile, covers }] of settings.entries()) {
      it.concurrent(`${when}, in ${count} histories`, { timeout: Math.max(900_000, count * 1000) }, async ({
        expect,
      }) => {
        const histories = [readOnlyEntriesChangeHands, ...randomHistories(seed + index, count - 1)];
        const coverage = noCoverage();
        for (let from = 0; from < count; from += batch) {
          const setting = { proxy, profile, disk: (index + from / batch) % 2 ? "ext4" : "xfs" };
          const played = await play(histories.slice(from, from + batch), setting, coverage);
          const failed = played.filter(({ fault }) => fault);
          if (failed.length > 0)
            expect.fail(
              `${failed.length} histories break it. One is:\n${await shortestStory(failed[0], setting)}`,
            );
        }
        expect(coverage.judged).toBeGreaterThan(3 * count);
        for (const name of covers) expect(coverage[name], name).toBeGreaterThan(count / 10);
      });
    }
  },
);
