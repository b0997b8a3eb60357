import io.airlift.slice.Slices;
import io.trino.plugin.hive.type.TypeInfoUtils;
import io.trino.plugin.hive.util.HiveBucketing;
import io.trino.plugin.hive.util.HiveBucketing.BucketingVersion;
import java.lang.reflect.Method;
import java.time.LocalDate;
import java.util.*;

/** Hive's bucketing version 2, as Trino implements it. */
public class TrinoHive extends Oracle {
    @Override
    List<?> answer(String name, List<?> args) throws Exception {
        Method hash = BucketingVersion.class.getDeclaredMethod("getBucketHashCode", List.class, Object[].class);
        Method bucket = HiveBucketing.class.getDeclaredMethod("getBucketNumber", int.class, int.class);
        Method.setAccessible(new Method[] {hash, bucket}, true);
        List<?> types = TypeInfoUtils.getTypeInfosFromTypeString((String) args.get(2));
        List<Object> ids = new ArrayList<>();
        for (Object row : (List<?>) args.get(0)) {
            Object[] values = each(Arrays.asList((Object[]) row), TrinoHive::trino).toArray();
            ids.add(bucket.invoke(null, hash.invoke(BucketingVersion.BUCKETING_V2, types, values), integer(args.get(1))));
        }
        return ids;
    }

    private static Object trino(Object value) {
        if (value instanceof String v) return Slices.utf8Slice(v);
        if (value instanceof LocalDate v) return v.toEpochDay();
        if (value instanceof Float v) return (long) Float.floatToIntBits(v);
        if (value instanceof Number v && !(value instanceof Double)) return v.longValue();
        return value;
    }
}
