// Reads and fills the form of templates/parts/filter.html as the JSON of a `Filter`.

import { FieldRows, isSame } from "./fields.js";

const ANY_TIME = { hours: null, weekdays: [] };
const EVERY_DAY = [0, 1, 2, 3, 4, 5, 6];
const TIME_KEYS = ["hours", "weekdays", "also_times"];

const isAnyTime = ({ hours, weekdays }) => !hours && !weekdays.length;

// The form shows `hours`, `weekdays` and `also_times` as one list, whose key is `times`.
export class FilterForm extends FieldRows {
  constructor(root) {
    super(root);
    this.fill({});
  }

  allow(isAllowed, alwaysShown) {
    super.allow((key) => (key === "times" ? isAllowed("hours") : isAllowed(key)), alwaysShown);
  }

  fill(filter) {
    const { hours = null, weekdays = [], also_times = [] } = filter;
    const times = isAnyTime({ hours, weekdays }) ? also_times : [{ hours, weekdays }, ...also_times];
    this.given = { times, fields: { hours, weekdays, also_times } };
    super.fill({ ...filter, times });
  }

  // Returns the fields that are set. It throws a `UserError` if one of them is incomplete.
  read() {
    const { times = [], ...values } = super.read();
    const [first = ANY_TIME, ...also_times] = times;
    // Beside other times, an empty first one would not count, though it stands for the whole week.
    const weekdays = also_times.length && isAnyTime(first) ? EVERY_DAY : first.weekdays;
    const fields = isSame(times, this.given.times) ? this.given.fields : { hours: first.hours, weekdays, also_times };
    return { ...values, ...Object.fromEntries(Object.entries(fields).filter(([, value]) => value?.length)) };
  }

  focus(keys) {
    return super.focus(keys.map((key) => (TIME_KEYS.includes(key) ? "times" : key)));
  }
}
