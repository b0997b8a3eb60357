import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.sql.Timestamp;
import java.time.LocalDate;
import java.util.*;
import org.apache.hadoop.hive.common.type.HiveDecimal;
import org.apache.hadoop.hive.serde2.io.*;
import org.apache.hadoop.hive.serde2.objectinspector.ObjectInspector;
import org.apache.hadoop.hive.serde2.objectinspector.ObjectInspectorUtils;
import org.apache.hadoop.hive.serde2.typeinfo.TypeInfoUtils;
import org.apache.hadoop.io.BooleanWritable;
import org.apache.hadoop.io.BytesWritable;
import org.apache.hadoop.io.FloatWritable;
import org.apache.hadoop.io.IntWritable;
import org.apache.hadoop.io.LongWritable;
import org.apache.hadoop.io.Text;
import org.apache.hive.common.util.Murmur3;

/** Bucketing by the Hive inside pyspark: version 1, and the hash that version 2 applies to a string. */
public class Hive extends Oracle {
    @Override
    List<?> answer(String name, List<?> args) {
        int n = integer(args.get(1));
        ObjectInspector[] inspectors = TypeInfoUtils.getTypeInfosFromTypeString((String) args.get(2)).stream()
                .map(TypeInfoUtils::getStandardWritableObjectInspectorFromTypeInfo).toArray(ObjectInspector[]::new);
        return each(args.get(0), row -> {
            Object[] fields = (Object[]) row;
            int hash = name.equals("v1")
                    ? ObjectInspectorUtils.getBucketHashCode(((List<?>) writable(fields)).toArray(), inspectors)
                    : fields[0] == null ? 0 : Murmur3.hash32(((String) fields[0]).getBytes(StandardCharsets.UTF_8));
            return ObjectInspectorUtils.getBucketNumber(hash, n);
        });
    }

    private static Object writable(Object value) {
        if (value instanceof Boolean v) return new BooleanWritable(v);
        if (value instanceof Byte v) return new ByteWritable(v);
        if (value instanceof Short v) return new ShortWritable(v);
        if (value instanceof Integer v) return new IntWritable(v);
        if (value instanceof Long v) return new LongWritable(v);
        if (value instanceof Float v) return new FloatWritable(v);
        if (value instanceof Double v) return new DoubleWritable(v);
        if (value instanceof String v) return new Text(v);
        if (value instanceof byte[] v) return new BytesWritable(v);
        if (value instanceof BigDecimal v) return new HiveDecimalWritable(HiveDecimal.create(v));
        if (value instanceof LocalDate v) return new DateWritable((int) v.toEpochDay());
        if (value instanceof Timestamp v) return new TimestampWritable(v);
        if (value instanceof Object[] v) return each(Arrays.asList(v), Hive::writable);
        return value == null ? null : each(value, Hive::writable);
    }
}
