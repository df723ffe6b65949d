// Power is cut while walks run. Whatever reached the disks must never make a later request skip wrongly.
import fc from "fast-check";
import { afterAll, beforeAll, expect, it } from "vitest";
import { Guest, whyNoGuest } from "../guest/guest.ts";
import { describeWith } from "../support/needs.ts";
import { sized } from "../support/run.ts";

const entries = 611;
const user = 1234;
const states = [
  { group: 2000, owner: 3000, label: "system_u:object_r:container_file_t:s0:c1,c2" },
  { group: 2001, owner: 3001, label: "system_u:object_r:container_file_t:s0:c3,c4" },
];
type State = (typeof states)[number];

// A user cannot set the mark on the root, so it becomes a record on a third disk, whose journal no other
// write flushes. With `--modes keep`, that record is all that stands between the cut and a false skip.
const volumes = [
  { path: "/mnt/xfs/volume", privileged: true },
  { path: "/mnt/ext4/volume", privileged: true },
  { path: "/mnt/xfs/own", privileged: false },
];
type Volume = (typeof volumes)[number];

const mountAll = `
  mkdir /mnt/{xfs,ext4,state}
  mount /dev/vda /mnt/xfs; mount /dev/vdb /mnt/ext4; mount -o commit=600 /dev/vdc /mnt/state`;

function prepare({ path, privileged }: Volume, { group, owner, label }: State): string {
  const asUser = `setpriv --reuid ${user} --regid ${user} --groups ${states.map((state) => state.group)}`;
  return privileged
    ? `volready prepare ${path} --json --group ${group} --owner ${owner} --label ${label}`
    : `${asUser} volready prepare ${path} --json --group ${group} --modes keep --state-dir /mnt/state`;
}

const cuts = fc.sample(
  fc.record({
    changedWhenFlushed: fc.noBias(fc.integer({ min: 1, max: entries })),
    millisecondsUntilCut: fc.noBias(fc.integer({ min: 0, max: 1500 })),
  }),
  { seed: 6, numRuns: sized(3, 30) },
);

describeWith([whyNoGuest], "a power cut during a walk", () => {
  let guest: Guest;

  async function read({ path, privileged }: Volume, state: State) {
    const listing = await guest.output(`find ${path} -printf '%y %U %G %m\\n'`);
    const labels = await guest.output(`getfattr -R -d -m security.selinux --absolute-names ${path}`);
    const rows = listing.trim().split("\n");
    const [root, ...rest] = rows.map((row) => {
      const [type, uid, gid, octal = ""] = row.split(" ");
      const bits = type === "d" ? 0o2770 : 0o660;
      const forKubelet = Number(gid) === state.group && (Number.parseInt(octal, 8) & bits) === bits;
      const right = privileged ? forKubelet && Number(uid) === state.owner : Number(gid) === state.group;
      return { forKubelet, right };
    });
    expect(rows).toHaveLength(entries);
    const unlabelled = privileged ? entries - (labels.split(state.label).length - 1) : 0;
    return {
      wrong: [root, ...rest].filter((entry) => !entry?.right).length + unlabelled,
      foolsKubelet: root?.forKubelet && !rest.every((entry) => entry.forKubelet),
    };
  }

  beforeAll(async () => {
    guest = await Guest.boot({ disks: [320, 64, 16, 16] });
    await guest.output(`
      mkfs.xfs -q /dev/vda; mkfs.ext4 -q /dev/vdb; mkfs.ext4 -q /dev/vdc
      ${mountAll}
      for tree in ${volumes.map(({ path }) => path).join(" ")}; do
        mkdir -p $tree/d{1..10}; touch $tree/d{1..10}/f{1..60}
      done
      chown -R ${user} /mnt/xfs/own /mnt/state
      ${volumes.map((volume) => prepare(volume, states[0] as State)).join("\n")}`);
  });
  afterAll(() => guest?.stop());

  // This has nothing to do with power cuts, but it needs a kernel with vfat, and a guest takes long to boot.
  it("vfat: a group that its mount options fix gives a failure that names them", async () => {
    await guest.output(`
      busybox mkdosfs /dev/vdd; modprobe -a vfat nls_cp437 nls_ascii
      mkdir /mnt/vfat; mount -t vfat -o gid=46 /dev/vdd /mnt/vfat; touch /mnt/vfat/file`);
    const { status, stdout } = await guest.run("volready prepare /mnt/vfat --group 2000 --json");
    expect([status, JSON.parse(stdout).cause]).toEqual([1, expect.stringMatching(/mount options \(gid=46,/)]);
  });

  it("leads to no false skip and no wrong entry, whether the old or the new state is asked next", async () => {
    let [old, next] = states as [State, State];
    const seenHalfChanged = new Set<string>();

    for (const [index, cut] of cuts.entries()) {
      // Each walk is held once it has come far enough, until that much is on the disk; then all go on to the cut.
      const walks = volumes.map(
        (volume) => `(
          ${prepare(volume, next)} --max-calls-per-second 200 > /dev/null &
          until [ $(find ${volume.path} -gid ${next.group} | wc -l) -ge ${cut.changedWhenFlushed} ]; do
            [ -d /proc/$! ] || break
            sleep 0.1
          done
          kill -STOP $! && echo $! >> /run/held
          sync -f ${volume.path}
        ) &`,
      );
      await guest.output(`
        sync; touch /run/held
        ${walks.join("\n")}
        wait
        xargs -r kill -CONT < /run/held || true
        sleep ${cut.millisecondsUntilCut / 1000}`);
      await guest.powerCycle();
      await guest.output(mountAll);

      const asked = index % 3 === 1 ? next : old;
      for (const volume of volumes) {
        const where = `${volume.path} after cut ${index}, ${JSON.stringify(cut)}`;
        const found = [await read(volume, old), await read(volume, next)];
        expect(found, where).not.toContainEqual(expect.objectContaining({ foolsKubelet: true }));
        const halfChanged = found.every(({ wrong }) => wrong > 0);
        if (halfChanged && asked === old) seenHalfChanged.add(volume.path);

        const { state } = JSON.parse(await guest.output(prepare(volume, asked)));
        expect(halfChanged ? ["done"] : ["done", "skipped"], where).toContain(state);
        expect((await read(volume, asked)).wrong, where).toBe(0);
      }
      if (asked === next) [old, next] = [next, old];
    }

    // Otherwise the cuts missed the one case in which a skip is tempting, and proved nothing.
    expect(seenHalfChanged).toEqual(new Set(volumes.map(({ path }) => path)));
    for (const volume of volumes) {
      expect(JSON.parse(await guest.output(prepare(volume, old))).state).toBe("skipped");
    }
  });
});
