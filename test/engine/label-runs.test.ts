import { expect, it } from "vitest";
import { prepare } from "../../src/index.ts";
import { describeWith, root } from "../support/needs.ts";
import { notPreparedFor, snapshot, touchedBetween } from "../support/oracle.ts";
import { shell } from "../support/run.ts";
import { withScratch } from "../support/scratch.ts";
import { fillDirectory } from "../support/trees.ts";

const label = "system_u:object_r:container_file_t:s0:c1,c2";

describeWith([root], "a long run of wrong labels, where most go unread", () => {
  it("labels every entry, and still gives a correct one no write", () =>
    withScratch(async (scratch) => {
      const path = scratch.dir();
      fillDirectory(path, 3000);
      shell(path, `chgrp 2000 f*07; chmod 660 f*07; setfattr -n security.selinux -v ${label} f*07`);
      const before = snapshot(path);
      const result = await prepare({ path, group: 2000, label }, { threads: 1, stateDir: scratch.dir() });

      const after = snapshot(path);
      expect(result).toMatchObject({ state: "done", changed: 3001 - 29 });
      expect(touchedBetween(before, after).filter((name) => name.endsWith("07"))).toEqual([]);
      expect(notPreparedFor(path, 2000)).toEqual([]);
      expect([...after].filter(([, entry]) => entry.label?.replace(/\0$/, "") !== label)).toEqual([]);
    }));
});
