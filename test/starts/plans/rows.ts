import { labelRows } from "./labels.ts";
import { neededRows } from "./needed.ts";
import { owedRows } from "./owed.ts";
import { runningRows } from "./running.ts";
import { viewRows } from "./views.ts";
import { walkRows } from "./walks.ts";

export const rows = [...walkRows, ...owedRows, ...runningRows, ...labelRows, ...viewRows, ...neededRows];
