import java.util.List;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.common.serialization.Serializer;

/** The Java producer's partitioner, behind the stock serializer for each key's class. */
public class Kafka extends Oracle {
    @Override
    @SuppressWarnings({"rawtypes", "unchecked"})
    List<?> answer(String name, List<?> args) {
        return each(args.get(0), key -> {
            if (key == null) return null;
            Serializer serializer = Serdes.serdeFrom(key.getClass()).serializer();
            return BuiltInPartitioner.partitionForKey(serializer.serialize("topic", key), integer(args.get(1)));
        });
    }
}
