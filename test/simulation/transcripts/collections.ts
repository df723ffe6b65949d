// Each is played into the file of the same name in expected/.

import type { Collection } from "./script.ts";
import * as nri from "./scripts/nri.ts";
import * as publishes from "./scripts/publishes.ts";
import * as settings from "./scripts/settings.ts";
import * as sweeps from "./scripts/sweeps.ts";
import * as upkeep from "./scripts/upkeep.ts";
import * as views from "./scripts/views.ts";
import * as walks from "./scripts/walks.ts";

export const collections: Record<string, Collection> = {
  nri,
  publishes,
  settings,
  sweeps,
  upkeep,
  views,
  walks,
};
